"""The builds on this box: which are whole, and when each becomes read-only.

A build stays writable until an instance has started on it, so that an app which writes there is
caught by name and in its deploy. From then on it is read-only.
"""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from carlos.base import files
from carlos.base.jobs import Priority
from carlos.base.layout import BuildPaths
from carlos.base.process.interface import StartFailed
from carlos.base.tasks import Locks, in_thread
from carlos.model.own_paths import keep_line
from carlos.model.records import App, Plan, Release
from carlos.runtime.releases import tree
from carlos.runtime.releases.build import Build, BuildTools
from carlos.storage.snapshots.tree import survey


class _Built(BaseModel):
    where: str  # a build holds paths, so one that has moved or lost its Python is made again
    fingerprint: str | None  # None once it is read-only


class Builder:
    def __init__(self, tools: BuildTools) -> None:
        self._tools = tools
        self._jobs = tools.jobs
        self._lock = Locks()
        self._sealed: set[str] = set()

    async def is_built(self, release: Release) -> bool:
        return release.id in self._sealed or await self._built(release) is not None

    async def build(self, app: App, release: Release, earlier: Sequence[Plan] = ()) -> Release:
        paths = self._paths(release)
        async with self._lock(release.id):
            built = await self._built(release)
            if built and not await self._is_touched(release, built):
                return release
            release, fingerprint = await Build(self._tools, app, release, earlier).run(), None
            if release.plan.own_paths:  # an instance's links to its files would count as writes
                await self._jobs.run(Priority.URGENT, tree.make_read_only, paths.code)
            else:
                fingerprint = (
                    await self._jobs.run(Priority.URGENT, survey, paths.code)
                ).fingerprint
            await self._note(paths, _Built(where=_where(paths.root), fingerprint=fingerprint))
        return release

    async def make_newer(self, release: Release, previous: Release) -> None:
        """Date this build's files after those of `previous`.

        After a rollback a browser asks for a page "if modified since" the bad one's date. With
        older files the app would answer 304, and the browser would keep the bad page.
        """
        paths, earlier = self._paths(release), self._paths(previous)
        after = int(previous.created_at)
        if earlier.record.exists():  # its files may be dated a moment ahead of its record
            dated = await in_thread(tree.oldest_time, earlier.code)
            after = int(max(earlier.record.stat().st_mtime, dated))
        async with self._lock(release.id):
            built = await self._built(release)
            if built is None or int(await in_thread(tree.oldest_time, paths.code)) > after:
                return
            is_watched = built.fingerprint and not await self._is_touched(release, built)
            moment = max(time.time(), after + 1)
            await self._jobs.run(Priority.URGENT, tree.set_times, paths.code, moment)
            if is_watched:
                now = await self._jobs.run(Priority.URGENT, survey, paths.code)
                await self._note(paths, built.model_copy(update={"fingerprint": now.fingerprint}))
            os.utime(paths.record, (moment, moment))

    async def require_untouched(self, release: Release, *, seal: bool) -> None:
        if release.id in self._sealed:
            return
        paths = self._paths(release)
        async with self._lock(release.id):
            if (built := await self._built(release)) is None:
                return
            if await self._is_touched(release, built):
                name = await self._jobs.run(Priority.URGENT, tree.last_written, paths.code)
                raise StartFailed(
                    f"wrote to {name!r} in its release, which all its instances share",
                    f"add {keep_line(release.plan, name)} to carlos.toml, or keep the database at "
                    "$CARLOS_DB and other files in $CARLOS_DATA_DIR",
                )
            if seal and built.fingerprint:
                dated = paths.record.stat().st_mtime  # `make_newer` may have set it ahead
                await self._note(paths, built.model_copy(update={"fingerprint": None}))
                os.utime(paths.record, (dated, dated))
                await self._jobs.run(Priority.URGENT, tree.make_read_only, paths.code)
            if seal:
                self._sealed.add(release.id)

    async def _built(self, release: Release) -> _Built | None:
        paths = self._paths(release)
        with suppress(FileNotFoundError, ValidationError):
            built = _Built.model_validate_json(await in_thread(paths.record.read_bytes))
            has_python = (paths.venv / "bin/python").exists()
            whole = paths.code.exists() and paths.venv.is_symlink() == has_python
            return built if whole and built.where == _where(paths.root) else None
        return None

    async def _is_touched(self, release: Release, built: _Built) -> bool:
        if built.fingerprint is None:
            return False
        now = await self._jobs.run(Priority.URGENT, survey, self._paths(release).code)
        return now.fingerprint != built.fingerprint

    async def _note(self, paths: BuildPaths, built: _Built) -> None:
        await in_thread(files.write, paths.record, built.model_dump_json().encode())

    def _paths(self, release: Release) -> BuildPaths:
        return self._tools.layout.build(release.app_id, release.id)


def _where(path: Path) -> str:
    return f"{path} {sys.base_prefix} {sys.version_info[:2]}"
