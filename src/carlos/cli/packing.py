"""A project's directory as an archive. The same files always give the same bytes."""

import gzip
import os
import sys
import tarfile
from pathlib import Path

from carlos.base import project
from carlos.cli.bars import Bars
from carlos.cli.selection import selected
from carlos.model.errors import BadInput
from carlos.model.names import MAX_RELEASE_BYTES, MAX_RELEASE_ENTRIES
from carlos.model.sizes import format_size

_LEAVE_OUT = "list what the app does not need in .carlosignore"


def pack(root: Path, target: Path, bar: Bars) -> None:
    root = root.resolve()
    names, sizes, total = [], [], 0
    for entry in selected(root):
        names.append(os.fsdecode(entry.path))
        size = entry.stat(follow_symlinks=False).st_size
        total += max(size, tarfile.BLOCKSIZE)
        if not entry.is_dir(follow_symlinks=False):
            sizes.append(size)
        if total > MAX_RELEASE_BYTES:
            raise BadInput(f"{str(root)!r} holds over 1 GiB", _LEAVE_OUT)
        if len(names) > MAX_RELEASE_ENTRIES:
            many = f"{MAX_RELEASE_ENTRIES:,} files and directories"
            raise BadInput(f"{str(root)!r} holds over {many}", _LEAVE_OUT)
    paths = list(map(Path, names))
    files = "1 file" if len(sizes) == 1 else f"{len(sizes):,} files"
    bar.hear({"step": f"uploading {files}, {format_size(sum(sizes))}"})
    with (
        target.open("wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for path in paths:
            _add(tar, root, path)
            bar.show("packing", min(tar.offset, total), total)


def _add(tar: tarfile.TarFile, root: Path, path: Path) -> None:
    member = tarfile.TarInfo(path.relative_to(root).as_posix())
    if path.is_symlink():
        project.require_inside(root, path)
        member.type, member.linkname = tarfile.SYMTYPE, path.readlink().as_posix()
        tar.addfile(member)
    elif path.is_dir():
        member.type, member.mode = tarfile.DIRTYPE, 0o755
        tar.addfile(member)
    else:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            is_program = bool(stat.st_mode & 0o100)
            if sys.platform == "win32":  # which has no such bit
                is_program = file.peek(4).startswith((b"#!", b"\x7fELF"))
            member.size, member.mode = stat.st_size, 0o755 if is_program else 0o644
            tar.addfile(member, file)
