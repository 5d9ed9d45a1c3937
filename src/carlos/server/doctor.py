"""`carlos doctor` where no box is running: the same checks, in this process."""

import asyncio
import tempfile
from contextlib import closing
from pathlib import Path

from carlos.base.jobs import ForkedJobs
from carlos.base.layout import Layout
from carlos.base.process.cgroups import NO_LIMITS, Cgroups
from carlos.base.process.confinement import Confinement
from carlos.base.process.isolation import Isolation
from carlos.base.process.launcher import Launcher
from carlos.base.process.tree import LaunchRecords
from carlos.control.reports import doctor
from carlos.model.addresses import Address
from carlos.model.checks import Check
from carlos.model.errors import CarlosError
from carlos.runtime import examination
from carlos.storage.attachment import chosen_store


def examine(layout: Layout, store: str | None) -> list[Check]:
    cgroups = Cgroups.claim()
    with (
        tempfile.TemporaryDirectory(prefix="carlos-", dir="/tmp") as scratch,
        closing(ForkedJobs(1)) as jobs,
    ):
        return asyncio.run(_examine(layout, store, Path(scratch), cgroups, jobs))


async def _examine(
    layout: Layout, store: str | None, scratch: Path, cgroups: Cgroups, jobs: ForkedJobs
) -> list[Check]:
    try:
        isolation = Isolation.on_this_machine([layout.root], [scratch])
    except CarlosError as error:
        checks = [Check("isolation", "failed", str(error))]
    else:
        confinement = Confinement.with_networks(
            isolation, cgroups, NO_LIMITS, Address("127.0.0.1", 8080)
        )
        with closing(Launcher(LaunchRecords(scratch / "running", 1), confinement)) as launcher:
            checks = await examination.examine(launcher, jobs, scratch)
            await launcher.end_spares_and_gateways()
    if layout.catalog.exists():
        checks.insert(0, Check("box", "failed", f"the box in {layout.root} is not running"))
    return checks + await doctor.examine(layout, chosen_store(layout, store), jobs)
