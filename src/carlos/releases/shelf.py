"""Gives a release's bytes their lasting place, and removes what is no longer wanted."""

import hashlib
import tarfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from carlos.core.records import Release
from carlos.releases.executable import check_startable
from carlos.system import files
from carlos.system.layout import Layout
from carlos.system.tasks import in_thread

_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class Upload:
    path: Path
    sha256: str
    size: int
    is_directory: bool

    @classmethod
    def checked(cls, path: Path) -> "Upload":
        """An executable, or a tar file of a directory. Blocks."""
        with path.open("rb") as file:
            head = file.read(tarfile.BLOCKSIZE)
            is_directory = head.startswith(_GZIP) or head.startswith(b"ustar", 257)
            if not is_directory:
                check_startable(path)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(path, digest, path.stat().st_size, is_directory)


class Shelf:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    async def keep(self, upload: Upload, release: Release) -> None:
        upload.path.chmod(0o400 if upload.is_directory else 0o500)
        place = self._layout.source if upload.is_directory else self._layout.executable
        await in_thread(files.publish, upload.path, place(release.app_id, release.id))

    async def keep_only(self, app_id: str, release_ids: Collection[str]) -> None:
        """Also removes the Python environments that only the others used."""
        await in_thread(self._keep_only, app_id, release_ids)

    def _keep_only(self, app_id: str, release_ids: Collection[str]) -> None:
        layout = self._layout
        used = {layout.build(app_id, kept).venv.resolve().name for kept in release_ids}
        for directory, wanted in (
            (layout.releases(app_id), release_ids),
            (layout.builds(app_id), release_ids),
            (layout.environments(app_id), used),
        ):
            for path in directory.glob("*"):
                if path.name not in wanted:
                    files.remove_tree(path)
            files.remove_if_empty(directory)
        if not layout.environments(app_id).exists():
            files.remove_tree(layout.package_cache(app_id))
