"""What git ignores in a directory of a repository, according to git itself."""

import os
import re
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from carlos.model.errors import CarlosError
from carlos.model.names import printable

# A hook is given these, and they would lead git away from the repository that we ask about.
_LOCATIONS = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"}
_UNREAD_RULES = re.compile(rb"unable to access '.*(\.gitignore|info/exclude)'")


@dataclass(frozen=True)
class Listing:
    kept: set[bytes]  # the tracked files, the others that are not ignored, and their directories
    ignored: set[bytes]

    def ignores(self, path: bytes, is_directory: bool) -> bool:
        """Whether git ignores a path. Git lists no empty directory, but an app may need one."""
        if path in self.kept:
            return False
        return path in self.ignored or not (is_directory or path.lower() in self._kept_in_any_case)

    @cached_property
    def _kept_in_any_case(self) -> set[bytes]:
        """The kept paths in lower case.

        With core.ignoreCase, git lists a file by its first name.
        """
        return {path.lower() for path in self.kept}


def ask_git(directory: Path) -> Listing | None:
    """Git's view of a directory, as if no rule excluded the directory itself or one above it.

    None outside a repository.
    """
    top = next((up for up in (directory, *directory.parents) if (up / ".git").exists()), None)
    if top is None:
        return None
    inside = directory.relative_to(top)
    asked_for = (re.sub(r"([*?[\\])", r"\\\1", str(up)) for up in (inside, *inside.parents))
    options = [*(f"--exclude=!/{name}/" for name in asked_for), "--", str(inside)]
    kept = _list_files(top, "--cached", *options)
    ignored = _list_files(top, "--ignored", "--directory", *options)
    # Git also lists a directory that no rule names, if all that it holds is ignored.
    return Listing(kept | _parents(kept), ignored - _parents(ignored))


def _list_files(top: Path, *options: str) -> set[bytes]:
    command = ["git", "--literal-pathspecs", "ls-files", "-z", "--others", "--exclude-standard"]
    variables = {name: value for name, value in os.environ.items() if name not in _LOCATIONS}
    variables |= {"GIT_CEILING_DIRECTORIES": str(top.parent), "LC_ALL": "C"}
    problem = f"cannot tell which files the repository at {str(top)!r} ignores"
    try:
        result = subprocess.run([*command, *options], cwd=top, env=variables, capture_output=True)
    except FileNotFoundError:
        raise CarlosError(f"{problem}, as git is not installed", "install git") from None
    if result.returncode or _UNREAD_RULES.search(result.stderr):
        said = printable(" ".join(os.fsdecode(result.stderr).split()))
        raise CarlosError(problem, f"git says: {said}")
    base = os.fsencode(top).rstrip(b"/") + b"/"
    return {base + name.rstrip(b"/") for name in result.stdout.split(b"\0") if name}


def _parents(paths: set[bytes]) -> set[bytes]:
    parents: set[bytes] = set()
    for path in paths:
        while (path := path.rpartition(b"/")[0]) and path not in parents:
            parents.add(path)
    return parents
