"""A project's directory as an archive. The same files always give the same bytes."""

import gzip
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from carlos.cli.bars import Bars
from carlos.core import procfile
from carlos.core.errors import BadInput
from carlos.core.names import MAX_RELEASE_BYTES
from carlos.system import source
from carlos.system.texts import read_text

NEVER_SENT = {".git", ".venv", ".env", "__pycache__"}
_UNLESS_ASKED_FOR = GitIgnoreSpec.from_lines([".env.*", "!.env.example", "!.env.sample"])
_DATABASES = (".sqlite3", ".sqlite", ".db")

Rules = list[tuple[Path, GitIgnoreSpec]]  # each with the directory that it is for, outermost first


def pack(root: Path, target: Path, bar: Bars) -> None:
    ignore_file = ".carlosignore" if (root / ".carlosignore").exists() else ".gitignore"
    paths, total = [], 0
    for path in _wanted(root, root, ignore_file, [(root, _UNLESS_ASKED_FOR)]):
        paths.append(path)
        total += max(path.lstat().st_size, tarfile.BLOCKSIZE)
        if total > MAX_RELEASE_BYTES:
            hint = "list what the app does not need in .carlosignore"
            raise BadInput(f"{str(root)!r} holds over 1 GiB", hint)
    for path in [path for path in paths if path.suffix in _DATABASES and path.is_file()][:1]:
        bar.hear(
            {
                "step": f"warning: {path.relative_to(root)} will be read-only, and shared by all "
                "instances; the app's own database belongs at $CARLOS_DB"
            }
        )
    with (
        target.open("wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for path in paths:
            _add(tar, root, path)
            bar.show("packing", min(tar.offset, total), total)


def _wanted(root: Path, directory: Path, ignore_file: str, rules: Rules) -> Iterator[Path]:
    if (directory / ignore_file).is_file():
        rules = [*rules, (directory, _read_rules(directory / ignore_file))]
    for path in sorted(directory.iterdir()):
        is_directory = path.is_dir() and not path.is_symlink()
        if path.name in NEVER_SENT or (is_directory and (path / "pyvenv.cfg").exists()):
            continue
        if _is_ignored(path, is_directory, rules) and path != root / procfile.NAME:
            continue
        if is_directory or path.is_symlink() or path.is_file():
            yield path
        if is_directory:
            yield from _wanted(root, path, ignore_file, rules)


def _read_rules(path: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(read_text(path).split("\n"))
    except ValueError as error:
        raise BadInput(f"{str(path)!r} has a bad pattern: {error}") from None


def _is_ignored(path: Path, is_directory: bool, rules: Rules) -> bool:
    for directory, spec in reversed(rules):
        name = f"{path.relative_to(directory)}{'/' if is_directory else ''}"
        if (ignored := spec.check_file(name).include) is not None:
            return ignored
    return False


def _add(tar: tarfile.TarFile, root: Path, path: Path) -> None:
    member = tarfile.TarInfo(str(path.relative_to(root)))
    if path.is_symlink():
        source.require_inside(root, path)
        member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
        tar.addfile(member)
    elif path.is_dir():
        member.type, member.mode = tarfile.DIRTYPE, 0o755
        tar.addfile(member)
    else:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            member.size, member.mode = stat.st_size, 0o755 if stat.st_mode & 0o100 else 0o644
            tar.addfile(member, file)
