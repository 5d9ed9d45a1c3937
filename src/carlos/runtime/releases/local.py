"""The releases on this box's disk: keeps uploads, shares them in a fleet, and prunes them."""

import hashlib
import tarfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from carlos.base import files, trees
from carlos.base.jobs import Jobs, Priority
from carlos.base.layout import Layout
from carlos.base.tasks import Locks, in_thread
from carlos.model.records import Release
from carlos.runtime.releases.executable import check_startable
from carlos.storage.releases import fetch_release, send_release
from carlos.storage.store import Store


@dataclass(frozen=True)
class Upload:
    path: Path
    sha256: str
    size: int
    is_directory: bool

    @classmethod
    def checked(cls, path: Path) -> "Upload":
        """Check and hash an executable, or a tar file of a directory. This blocks."""
        with path.open("rb") as file:
            head = file.read(tarfile.BLOCKSIZE)
            is_directory = trees.is_archive(head)
            if not is_directory:
                check_startable(head)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(path, digest, path.stat().st_size, is_directory)


class LocalReleases:
    def __init__(self, layout: Layout, jobs: Jobs, shared: Store | None = None) -> None:
        """In a fleet, releases go from box to box through the `shared` store."""
        self._layout = layout
        self._jobs = jobs
        self._shared = shared
        self.lock = Locks()  # an app's ships, deploys and prunings hold the one with its id

    async def share(self, release: Release) -> None:
        if self._shared:
            ids, layout = (release.app_id, release.id), self._layout
            await self._jobs.run(
                Priority.URGENT, send_release, layout, layout.release(*ids), self._shared, *ids
            )

    async def provide(self, release: Release) -> None:
        ids = release.app_id, release.id
        if self._shared:
            async with self.lock(release.id):
                if not self._layout.release(*ids).exists():
                    await self._jobs.run(
                        Priority.URGENT, fetch_release, self._layout, self._shared, *ids
                    )

    async def keep(self, upload: Upload, release: Release) -> None:
        upload.path.chmod(0o400 if upload.is_directory else 0o500)
        place = self._layout.source if upload.is_directory else self._layout.executable
        await in_thread(files.publish, upload.path, place(release.app_id, release.id))

    async def keep_only(self, app_id: str, release_ids: Collection[str]) -> None:
        """Remove an app's other releases, and the Python environments that only those used."""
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
        if not layout.builds(app_id).exists():
            files.remove_tree(layout.package_cache(app_id))
