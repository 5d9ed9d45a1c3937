"""The check of `carlos doctor` that saves a trial app's database while that app has it open."""

import asyncio
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from carlos.base.jobs import Jobs, Priority
from carlos.base.layout import DATABASE_NAME
from carlos.base.process.isolation import Access
from carlos.base.process.launcher import Environment, Launch, Launcher
from carlos.model.checks import Check
from carlos.model.errors import CarlosError
from carlos.model.snapshots import Occasion, Snapshot
from carlos.storage.snapshots.capture import Order, capture
from carlos.storage.snapshots.restore import restore
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import upload
from carlos.storage.store import DirectoryStore

_TIMEOUT = 30
# Its row is only in the WAL, so a plain copy of the database's file would lack it.
_APP = f"""
import sqlite3, time
db = sqlite3.connect("{DATABASE_NAME}")
db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE trial AS SELECT 'written'")
print("ready", flush=True)
time.sleep({10 * _TIMEOUT})
"""


async def check_snapshot(launcher: Launcher, jobs: Jobs, private: Path) -> Check:
    with tempfile.TemporaryDirectory(dir=private) as directory:
        (data := Path(directory, "data")).mkdir()
        command, has_spoken = [sys.executable, "-ISc", _APP], asyncio.Event()
        access = Access(write=[data], areas=[data])
        app = launcher.launch(
            Launch(command, data, Environment({}), lambda _: has_spoken.set(), access)
        )
        try:
            await asyncio.wait_for(has_spoken.wait(), _TIMEOUT)
            if app.last_output() != "ready":
                raise CarlosError(f"the trial app failed: {app.last_output()[-300:]}")
            await jobs.run(Priority.URGENT, _save_and_read_back, data, Path(directory))
        except (CarlosError, OSError, RuntimeError) as error:  # the last is a job's traceback
            reason = (str(error) or "the trial app did not start").splitlines()[-1]
            return Check("snapshot", "failed", f"a database in use cannot be saved: {reason}")
        finally:
            await app.stop()
    return Check("snapshot", "ok", "a running app's database was saved and restored")


def _save_and_read_back(data: Path, work: Path) -> None:
    (work / "store").mkdir()
    series = Series(DirectoryStore(work / "store"), "trial")
    order = Order(data, Snapshot(1, 1, int(time.time()), Occasion.ONLINE), series)
    snapshot = capture(order, work / "out").snapshot
    upload(series, snapshot, work / "out")
    restore(series, snapshot, work / "restored")
    with closing(sqlite3.connect(work / "restored" / DATABASE_NAME)) as db:
        if db.execute("SELECT * FROM trial").fetchall() != [("written",)]:
            raise CarlosError("the snapshot lacks what the app wrote")
