"""A file for each live launch, from which the next box finds what a dead one left."""

import asyncio
import json
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from carlos.base.files import make_directory, remove_if_empty
from carlos.base.machine import place_of
from carlos.base.process.tree import ProcessTree

log = logging.getLogger(__name__)


class LaunchRecords:
    def __init__(self, directory: Path, timeout: float) -> None:
        make_directory(directory)
        self._directory = directory
        self.timeout = timeout  # between SIGTERM and SIGKILL
        # Records from before a reboot, or in a copy of the directory, name others' processes.
        self._owner = place_of(directory)

    def note(self, tree: ProcessTree) -> None:
        with (self._directory / tree.marker).open("a") as file:
            file.write(json.dumps({"owner": self._owner, "family": asdict(tree)}) + "\n")

    def remove(self, tree: ProcessTree) -> None:
        for cgroup in tree.cgroups:
            remove_if_empty(Path(cgroup))
        (self._directory / tree.marker).unlink(missing_ok=True)

    async def stop_leftovers(self) -> None:
        await asyncio.gather(*map(self._stop_leftover, self._directory.iterdir()))

    async def _stop_leftover(self, entry: Path) -> None:
        notes = []
        with suppress(FileNotFoundError):  # the box or its watchdog has removed it meanwhile
            notes = [json.loads(line) for line in entry.read_bytes().split(b"\n")[:-1]]
        if notes and notes[-1]["owner"] == self._owner:
            log.warning("stopping what the last box left running (launch %s)", entry.name)
            await (tree := ProcessTree(**notes[-1]["family"])).end(self.timeout)
            self.remove(tree)
        entry.unlink(missing_ok=True)
