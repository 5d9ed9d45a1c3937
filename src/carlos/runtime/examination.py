"""The checks of `carlos doctor` that launch a test app: its isolation, limits and snapshot."""

import asyncio
import json
import socket
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from carlos.base.jobs import Jobs, Priority
from carlos.base.layout import DATABASE_NAME
from carlos.base.process.cgroups import NO_LIMITS, Limits, has_swap
from carlos.base.process.child import Child
from carlos.base.process.confinement import NEEDS_A_CGROUP
from carlos.base.process.interface import run_to_success
from carlos.base.process.isolation import Access
from carlos.base.process.launcher import Environment, Launch, Launcher
from carlos.base.process.networks import Account
from carlos.base.sandbox import trials
from carlos.model.checks import Check
from carlos.model.errors import CarlosError
from carlos.model.snapshots import Occasion, Snapshot
from carlos.storage.snapshots.capture import Order, capture
from carlos.storage.snapshots.restore import restore
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import upload
from carlos.storage.store import DirectoryStore

_TIMEOUT = 30
# For each check: what a refusal means, and what the machine needs in order to refuse.
_MEANINGS = {
    "files": ("cannot read another's files or the box's", "Landlock"),
    "file modes": ("cannot chmod another's files or the box's", "unprivileged user namespaces"),
    "environments": ("cannot read another process's environment", "Landlock"),
    "signals": ("cannot signal or kill other processes", "user namespaces, or Linux 6.12"),
    "command lines": ("cannot see other processes", "user namespaces, and a /proc with no masks"),
    "resource limits": ("cannot lower another process's limits", "x86-64 or arm64"),
    "unix sockets": ("cannot connect to another's socket", "Landlock ABI 9, or user namespaces"),
    "local ports": ("of a member cannot reach the box's loopback", "networks of their own"),
}
_GREEDY = {
    "memory limit": (Limits(memory=32 * 2**20), "b'x' * 2**27"),
    "process limit": (
        Limits(processes=4),
        "import _thread as t, time\nfor _ in range(8): t.start_new_thread(time.sleep, (9,))",
    ),
}
# Its row is only in the WAL, so a plain copy of the database's file would lack it.
_APP = f"""
import sqlite3, time
db = sqlite3.connect("{DATABASE_NAME}")
db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE trial AS SELECT 'written'")
print("ready", flush=True)
time.sleep({10 * _TIMEOUT})
"""


async def examine(launcher: Launcher, jobs: Jobs, private: Path) -> list[Check]:
    is_on = launcher.confinement.isolation is not None
    refused = await _try_decoys(launcher, private)
    checks = []
    for name, (meaning, needs) in _MEANINGS.items():
        why_not = f"this needs {needs}" if is_on else "isolation is off"
        detail = f"an app {meaning}" if refused[name] else f"not enforced: {why_not}"
        checks.append(Check(name, "ok" if refused[name] else "warning", detail))
    checks += [await _network(launcher), _processor(launcher), _suspension(launcher)]
    for name, (limits, code) in _GREEDY.items():
        failure = await run_to_success(_python(launcher, "-c", code, limits=limits), _TIMEOUT)
        if failure and "went past" in failure:
            checks.append(Check(name, "ok", "an app that goes past it is stopped"))
        else:
            detail = "not enforced: this needs a cgroup, as from systemd's Delegate=yes"
            checks.append(Check(name, "warning", detail))
    return [*checks, await _check_snapshot(launcher, jobs, private)]


async def _network(launcher: Launcher) -> Check:
    confinement = launcher.confinement
    if confinement.networks is None:
        why_not = confinement.networks_need or "isolation is off"
        return Check("network", "warning", f"apps share the machine's: {why_not}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()}, 10)"
        process = _python(launcher, "-c", code, account=Account("doctor", is_operator=True))
        if failure := await run_to_success(process, _TIMEOUT):
            last_line = process.last_output().rpartition("\n")[2] or failure
            return Check("network", "failed", f"slirp4netns does not lead out: {last_line}")
    return Check("network", "ok", "each instance and build has its own")


def _processor(launcher: Launcher) -> Check:
    if "cpu" in launcher.confinement.cgroups.homes:
        return Check("processor", "ok", "instances share it evenly")
    return Check("processor", "warning", f"not shared evenly: {NEEDS_A_CGROUP}")


def _suspension(launcher: Launcher) -> Check:
    if not has_swap():
        does = "is only frozen, as this machine has no swap"
    elif "memory" not in launcher.confinement.cgroups.homes:
        does = "is only frozen; paging it out needs a cgroup, as from systemd's Delegate=yes"
    else:
        does = "is frozen, and its memory is paged out to swap"
    return Check("suspension", "ok", f"a suspended app {does}")


async def _try_decoys(launcher: Launcher, private: Path) -> dict[str, bool]:
    with (
        tempfile.TemporaryDirectory(dir=private) as decoys,
        socket.create_server(f"{decoys}/socket", family=socket.AF_UNIX),
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        Path(decoys, "file").touch()
        neighbour = _python(launcher, "-c", f"import time; time.sleep({_TIMEOUT})")
        try:
            targets = await neighbour.pid(), listener.getsockname()[1]
            prober = _python(
                launcher, trials.__file__, decoys, *map(str, targets), account=Account("doctor")
            )
            if failure := await run_to_success(prober, _TIMEOUT):
                raise CarlosError(f"a trial process {failure}: {prober.last_output()[-300:]}")
        finally:
            await neighbour.stop()
    refused: dict[str, bool] = json.loads(prober.last_output())
    return refused


def _python(
    launcher: Launcher, *arguments: str, limits: Limits = NO_LIMITS, account: Account | None = None
) -> Child:
    command, access = [sys.executable, "-IS", *arguments], Access([Path(trials.__file__)])
    return launcher.launch(
        Launch(command, Path("/"), Environment({}), lambda _: None, access, limits, account=account)
    )


async def _check_snapshot(launcher: Launcher, jobs: Jobs, private: Path) -> Check:
    """Save a test app's database while that app has it open, and read it back."""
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
