"""Checks what this machine really keeps an app from, by launching one that tries."""

import json
import socket
import sys
import tempfile
from pathlib import Path

from carlos.base.jobs import Jobs
from carlos.base.process.cgroups import NO_LIMITS, Limits
from carlos.base.process.child import Child
from carlos.base.process.interface import run_to_success
from carlos.base.process.isolation import Access
from carlos.base.process.launcher import Environment, Launch, Launcher
from carlos.base.sandbox import trials
from carlos.model.checks import Check
from carlos.model.errors import CarlosError
from carlos.runtime.ports import Ports
from carlos.runtime.trial_snapshot import check_snapshot

_TIMEOUT = 30
# For each check: what a refusal means, and what the machine needs in order to refuse.
_MEANINGS = {
    "files": ("cannot read another's files or the box's", "Landlock"),
    "file modes": ("cannot chmod another's files or the box's", "unprivileged user namespaces"),
    "environments": ("cannot read another process's environment", "Landlock"),
    "signals": ("cannot signal or kill other processes", "Linux 6.12"),
    "resource limits": ("cannot lower another process's limits", "x86-64 or arm64"),
    "unix sockets": ("cannot connect to another's socket", "Landlock ABI 9, or user namespaces"),
    "taking a port": ("cannot listen on another's port", "Linux 6.7"),
}
_GREEDY = {
    "memory limit": (Limits(memory=32 * 2**20), "b'x' * 2**27"),
    "process limit": (
        Limits(processes=4),
        "import _thread as t, time\nfor _ in range(8): t.start_new_thread(time.sleep, (9,))",
    ),
}


async def examine(launcher: Launcher, jobs: Jobs, private: Path) -> list[Check]:
    is_on, refused = (
        launcher.confinement.isolation is not None,
        await _try_decoys(launcher, private),
    )
    checks = []
    for name, (meaning, needs) in _MEANINGS.items():
        why_not = f"this needs {needs}" if is_on else "isolation is off"
        detail = f"an app {meaning}" if refused[name] else f"not enforced: {why_not}"
        checks.append(Check(name, "ok" if refused[name] else "warning", detail))
    if not refused["local ports"]:
        detail = "not enforced: an app can connect to any TCP port, another's $PORT included"
        checks.append(Check("local ports", "warning", detail))
    for name, (limits, code) in _GREEDY.items():
        failure = await run_to_success(_python(launcher, "-c", code, limits=limits), _TIMEOUT)
        if failure and "went past" in failure:
            checks.append(Check(name, "ok", "an app that goes past it is stopped"))
        else:
            detail = "not enforced: this needs a cgroup, as from systemd's Delegate=yes"
            checks.append(Check(name, "warning", detail))
    return [*checks, await check_snapshot(launcher, jobs, private)]


async def _try_decoys(launcher: Launcher, private: Path) -> dict[str, bool]:
    with (
        tempfile.TemporaryDirectory(dir=private) as decoys,
        socket.create_server(f"{decoys}/socket", family=socket.AF_UNIX),
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        Path(decoys, "file").touch()
        neighbour = _python(launcher, "-c", f"import time; time.sleep({_TIMEOUT})")
        try:
            targets = await neighbour.pid(), listener.getsockname()[1], Ports().borrow()
            prober = _python(launcher, trials.__file__, decoys, *map(str, targets))
            if failure := await run_to_success(prober, _TIMEOUT):
                raise CarlosError(f"a trial process {failure}: {prober.last_output()[-300:]}")
        finally:
            await neighbour.stop()
    refused: dict[str, bool] = json.loads(prober.last_output())
    return refused


def _python(launcher: Launcher, *arguments: str, limits: Limits = NO_LIMITS) -> Child:
    command, access = [sys.executable, "-IS", *arguments], Access([Path(trials.__file__)])
    return launcher.launch(
        Launch(command, Path("/"), Environment({}), lambda _: None, access, limits)
    )
