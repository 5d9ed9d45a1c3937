"""Which of a project's files are uploaded."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from carlos.cli.patterns import (
    Patterns,
    excludes,
    lets_through_below,
    parse_patterns,
    read_patterns,
)
from carlos.cli.repository import Listing, ask_git
from carlos.model import procfile
from carlos.model.errors import BadInput

_NEVER_SENT = {b".git", b".venv", b".env", b"__pycache__"}
_UNLESS_ASKED_FOR = b".env.*\n!.env.example\n!.env.sample"


@dataclass(frozen=True)
class _Rules:
    carlosignore: Patterns
    gitignore: Patterns
    git: Listing | None  # in a repository
    is_ignored: bool = False  # git ignores the directory, so only what a ! line names goes

    def git_ignores(self, entry: os.DirEntry[bytes], is_directory: bool) -> bool:
        if self.is_ignored or (self.git and self.git.ignores(entry.path, is_directory)):
            return True
        # Git does not know that we leave out .env.* unless a ! line asks for it.
        ours_to_match = self.git is None or entry.name.startswith(b".env.")
        return ours_to_match and bool(excludes(self.gitignore, entry.path, is_directory))


def selected(root: Path) -> Iterator[os.DirEntry[bytes]]:
    """The files, links and directories to upload from a resolved path, in a fixed order."""
    always = os.fsencode(root / procfile.NAME)
    rules = _Rules((), parse_patterns(_UNLESS_ASKED_FOR, root), ask_git(root))
    if rules.git and os.fsencode(root) not in rules.git.kept and not _asks_for_any(root):
        raise BadInput(
            f"git ignores every file in {str(root)!r}",
            "run `git init` there, or name what to upload in .carlosignore with lines like !*.py",
        )
    return _walk(root, rules, always)


def _asks_for_any(root: Path) -> bool:
    return not all(pattern.excludes for pattern in read_patterns(root / ".carlosignore"))


def _walk(directory: Path, rules: _Rules, always: bytes) -> Iterator[os.DirEntry[bytes]]:
    rules = replace(
        rules,
        carlosignore=rules.carlosignore + read_patterns(directory / ".carlosignore"),
        gitignore=rules.gitignore + read_patterns(directory / ".gitignore"),
    )
    for entry in sorted(os.scandir(os.fsencode(directory)), key=lambda entry: entry.name):
        is_directory = entry.is_dir(follow_symlinks=False)
        ours = entry.path != always and excludes(rules.carlosignore, entry.path, is_directory)
        if ours or entry.name in _NEVER_SENT:
            continue
        gits = rules.git_ignores(entry, is_directory)
        is_ignored = gits and ours is None
        if not is_directory:
            if not is_ignored and (entry.is_symlink() or entry.is_file()):
                yield entry
        elif not is_ignored or lets_through_below(rules.carlosignore, entry.path):
            path = Path(os.fsdecode(entry.path))
            if (path / "pyvenv.cfg").exists():
                continue
            # Git's listing stops at an ignored directory, and at another repository.
            is_unlisted = (gits and rules.git is not None) or (path / ".git").exists()
            git = ask_git(path) if is_unlisted and not is_ignored else rules.git
            yield entry
            yield from _walk(path, replace(rules, git=git, is_ignored=is_ignored), always)
