"""`carlos doctor` where no box is running: the same checks, in this process."""

import asyncio
import tempfile
from contextlib import closing
from pathlib import Path

from carlos.backup import chosen_store
from carlos.core.checks import Check
from carlos.core.errors import CarlosError
from carlos.process import Cgroups, Confinement, Isolation, Launcher, Ledger
from carlos.reports import doctor
from carlos.runtime import examination
from carlos.system.helpers import ForkedHelpers
from carlos.system.layout import Layout


def examine(layout: Layout, store: str | None) -> list[Check]:
    cgroups = Cgroups.claim()
    with (
        tempfile.TemporaryDirectory(prefix="carlos-", dir="/tmp") as scratch,
        closing(ForkedHelpers(1)) as helpers,
    ):
        return asyncio.run(_examine(layout, store, Path(scratch), cgroups, helpers))


async def _examine(
    layout: Layout, store: str | None, scratch: Path, cgroups: Cgroups, helpers: ForkedHelpers
) -> list[Check]:
    try:
        confinement = Confinement(Isolation.on_this_machine([layout.root], scratch), cgroups)
    except CarlosError as error:
        checks = [Check("isolation", "failed", str(error))]
    else:
        with closing(Launcher(Ledger(scratch / "running", 1), confinement)) as launcher:
            checks = await examination.examine(launcher, helpers, scratch)
    if layout.catalog.exists():
        checks.insert(0, Check("box", "failed", f"the box in {layout.root} is not running"))
    return checks + await doctor.examine(layout, chosen_store(layout, store), helpers)
