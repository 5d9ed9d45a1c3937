"""A file for each live launch, from which the next box finds what a dead one left."""

import asyncio
import json
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from carlos.process.family import Family
from carlos.system.files import make_directory, remove_if_empty
from carlos.system.machine import place_of

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, directory: Path, patience: float) -> None:
        make_directory(directory)
        self._directory = directory
        self.patience = patience  # between SIGTERM and SIGKILL
        # A ledger from before a reboot, or in a copy of the directory, names others' processes.
        self._owner = place_of(directory)

    def note(self, family: Family) -> None:
        with (self._directory / family.marker).open("a") as file:
            file.write(json.dumps({"owner": self._owner, "family": asdict(family)}) + "\n")

    def strike(self, family: Family) -> None:
        for cgroup in family.cgroups:
            remove_if_empty(Path(cgroup))
        (self._directory / family.marker).unlink(missing_ok=True)

    async def stop_leftovers(self) -> None:
        await asyncio.gather(*map(self._stop_leftover, self._directory.iterdir()))

    async def _stop_leftover(self, entry: Path) -> None:
        notes = []
        with suppress(FileNotFoundError):  # the box or its watchdog has struck it meanwhile
            notes = [json.loads(line) for line in entry.read_bytes().split(b"\n")[:-1]]
        if notes and notes[-1]["owner"] == self._owner:
            log.warning("stopping what the last box left running (launch %s)", entry.name)
            await (family := Family(**notes[-1]["family"])).end(self.patience)
            self.strike(family)
        entry.unlink(missing_ok=True)
