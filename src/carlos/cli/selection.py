"""Which of a project's files are uploaded. In a repository, git itself says what it ignores."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from carlos.base.project import read_project_file
from carlos.cli.patterns import (
    Patterns,
    as_git_spells,
    excludes,
    lets_through_below,
    parse_patterns,
    read_patterns,
)
from carlos.model import procfile, project_file
from carlos.model.errors import BadInput, CarlosError
from carlos.model.names import printable

# A hook is given these, and they would lead git away from the repository that we ask about.
_LOCATIONS = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"}
_UNREAD_RULES = re.compile(rb"unable to access '.*(\.gitignore|info/exclude)'")
_NEVER_SENT = {b".git", b".venv", b".env", b"__pycache__"}
_UNLESS_ASKED_FOR = b".env.*\n!.env.example\n!.env.sample"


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
    asked_for = (re.sub(r"([*?[\\])", r"\\\1", up.as_posix()) for up in (inside, *inside.parents))
    options = [*(f"--exclude=!/{name}/" for name in asked_for), "--", inside.as_posix()]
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
    base = as_git_spells(top).rstrip(b"/") + b"/"
    return {base + name.rstrip(b"/") for name in result.stdout.split(b"\0") if name}


def _parents(paths: set[bytes]) -> set[bytes]:
    parents: set[bytes] = set()
    for path in paths:
        while (path := path.rpartition(b"/")[0]) and path not in parents:
            parents.add(path)
    return parents


@dataclass(frozen=True)
class _Rules:
    carlosignore: Patterns
    gitignore: Patterns
    git: Listing | None  # in a repository
    is_ignored: bool = False  # git ignores the directory, so only what a ! line names goes

    def git_ignores(self, entry: os.DirEntry[bytes], is_directory: bool) -> bool:
        path = as_git_spells(entry.path)
        if self.is_ignored or (self.git and self.git.ignores(path, is_directory)):
            return True
        # Git does not know that we leave out .env.* unless a ! line asks for it.
        ours_to_match = self.git is None or entry.name.startswith(b".env.")
        return ours_to_match and bool(excludes(self.gitignore, path, is_directory))


def selected(root: Path) -> Iterator[os.DirEntry[bytes]]:
    """The files, links and directories to upload from a resolved path, in a fixed order."""
    always = {as_git_spells(root / name) for name in (procfile.NAME, project_file.NAME)}
    rules = _Rules(_of_the_developer(root), parse_patterns(_UNLESS_ASKED_FOR, root), ask_git(root))
    if rules.git and as_git_spells(root) not in rules.git.kept and not _asks_for_any(root):
        raise BadInput(
            f"git ignores every file in {str(root)!r}",
            "run `git init` there, or name what to upload in .carlosignore with lines like !*.py",
        )
    return _walk(root, rules, always)


def _of_the_developer(root: Path) -> Patterns:
    """What a project without a Procfile has for development alone, and the box makes afresh."""
    if (root / procfile.NAME).exists():
        return ()
    is_seed = any(path.endswith("db.sqlite3") for path in read_project_file(root).keep)
    has_own_database = (root / "manage.py").exists() and not is_seed
    patterns = b"node_modules/\n" * (root / "package.json").exists()
    return parse_patterns(patterns + b"/db.sqlite3\n/db.sqlite3-*" * has_own_database, root)


def _asks_for_any(root: Path) -> bool:
    return not all(pattern.excludes for pattern in read_patterns(root / ".carlosignore"))


def _walk(directory: Path, rules: _Rules, always: set[bytes]) -> Iterator[os.DirEntry[bytes]]:
    rules = replace(
        rules,
        carlosignore=rules.carlosignore + read_patterns(directory / ".carlosignore"),
        gitignore=rules.gitignore + read_patterns(directory / ".gitignore"),
    )
    for entry in sorted(os.scandir(os.fsencode(directory)), key=lambda entry: entry.name):
        is_directory, spelled = entry.is_dir(follow_symlinks=False), as_git_spells(entry.path)
        ours = spelled not in always and excludes(rules.carlosignore, spelled, is_directory)
        if ours or entry.name in _NEVER_SENT:
            continue
        gits = rules.git_ignores(entry, is_directory)
        is_ignored = gits and ours is None
        if not is_directory:
            if not is_ignored and (entry.is_symlink() or entry.is_file()):
                yield entry
        elif not is_ignored or lets_through_below(rules.carlosignore, spelled):
            path = Path(os.fsdecode(entry.path))
            if (path / "pyvenv.cfg").exists():
                continue
            # Git's listing stops at an ignored directory, and at another repository.
            is_unlisted = (gits and rules.git is not None) or (path / ".git").exists()
            git = ask_git(path) if is_unlisted and not is_ignored else rules.git
            yield entry
            yield from _walk(path, replace(rules, git=git, is_ignored=is_ignored), always)
