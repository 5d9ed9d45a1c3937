import asyncio
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from carlos.base.process.confinement import Confinement
from carlos.base.process.freezing import Frozen
from carlos.base.process.interface import StartFailed
from carlos.base.process.launcher import Environment, Launch, Launcher
from carlos.base.process.pausing import resume
from carlos.base.process.server import Place, SocketServer, until_ready
from carlos.base.process.tree import LaunchRecords
from tests.support.waiting import is_running, until


async def launched(launcher, directory, script, sink=len, secrets=()):
    environment = Environment({"PATH": os.environ["PATH"], "HOME": str(directory)}, secrets)
    child = launcher.launch(Launch(["sh", "-c", script], directory, environment, sink))
    async with asyncio.timeout(30):
        while not child.last_output().endswith("ready"):
            await asyncio.sleep(0.01)
    return child


def test_what_ignores_sigterm_is_killed(tmp_path):
    async def scenario():
        script = "trap '' TERM; sleep 300 & echo $! ready; wait"
        child = await launched(
            Launcher(LaunchRecords(tmp_path / "running", 0.2), Confinement()), tmp_path, script
        )
        await child.stop()
        return child

    child = asyncio.run(scenario())
    assert child.exited.result() == -9
    assert not is_running(child.last_output().split()[0])
    assert list((tmp_path / "running").iterdir()) == []


FINISHING_SLOWLY = """
process.once("SIGTERM", () => setTimeout(() => { console.log("finished"); process.exit() }, 1000))
setInterval(() => {}, 1000)
console.log("ready")
"""
WRAPPERS = {
    "npm with exec": "exec npm start",
    "npm without exec": "exec npm run without-exec",
    "passes it on and waits": "trap 'kill $!; wait' TERM; node s.js & wait",
    "passes it on and exits": "trap 'kill $!; exit' TERM; node s.js & wait",
    "keeps it": "trap : TERM; node s.js; :",
    "ignores it": "trap '' TERM; node s.js; :",
}


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed; `make tools` does that")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_program_under_a_wrapper_gets_one_sigterm(tmp_path, wrapper):
    scripts = {"start": "exec node s.js", "without-exec": "node s.js; :"}
    (tmp_path / "package.json").write_text(json.dumps({"scripts": scripts}))
    (tmp_path / ".npmrc").write_text("offline=true\nupdate-notifier=false")
    (tmp_path / "s.js").write_text(FINISHING_SLOWLY)

    async def scenario():
        launcher = Launcher(LaunchRecords(tmp_path / "running", 10), Confinement())
        child = await launched(launcher, tmp_path, WRAPPERS[wrapper])
        # The wrapper is held back, or the kernel might merge its signal with one from the box.
        os.kill(pid := await child.pid(), signal.SIGSTOP)
        stopping = asyncio.create_task(child.stop())
        await asyncio.sleep(0.3)
        os.kill(pid, signal.SIGCONT)
        await stopping
        return child.last_output()

    assert "finished" in asyncio.run(scenario())


def test_a_copy_of_the_ledger_stops_nothing(tmp_path):
    async def scenario():
        script = "echo $$ ready; exec sleep 300"
        child = await launched(
            Launcher(LaunchRecords(tmp_path / "running", 5), Confinement()), tmp_path, script
        )
        shutil.copytree(tmp_path / "running", tmp_path / "copy")
        await LaunchRecords(tmp_path / "copy", 5).stop_leftovers()
        assert is_running(child.last_output().split()[0])
        await LaunchRecords(tmp_path / "running", 5).stop_leftovers()
        assert not is_running(child.last_output().split()[0])
        await child.stop()

    asyncio.run(scenario())


def test_a_secret_is_hidden_however_it_is_escaped(tmp_path):
    pieces = []

    async def scenario():
        script = (
            r"printf '%s\n' 'a%2Fb%20%C3%A9%3D' 'a%2Fb+%C3%A9%3D' 'a/b \xc3\xa9='; printf ready"
        )
        launcher = Launcher(LaunchRecords(tmp_path / "running", 5), Confinement())
        await (await launched(launcher, tmp_path, script, pieces.append, ["a/b é="])).stop()

    asyncio.run(scenario())
    assert "".join(pieces).split() == [*["[secret]"] * 3, "ready"]


def test_a_secret_is_hidden_however_it_is_split(tmp_path):
    pieces = []

    async def scenario():
        script = """printf 'a hunt'; sleep 0.05; echo 'er2 b'; echo second-line
        printf '%s\\n' 'first-line\\nsecond-line'
        for n in $(seq 9000); do printf hunter2-; done; printf ready"""
        launcher = Launcher(LaunchRecords(tmp_path / "running", 5), Confinement())
        secrets = ["hunter2", "first-line\nsecond-line", "a"]
        await (await launched(launcher, tmp_path, script, pieces.append, secrets)).stop()

    asyncio.run(scenario())
    first, second, escaped, *long = "".join(pieces).splitlines()
    assert (first, second, "".join(long)) == (
        "a [secret] b",
        "[secret]",
        "[secret]-" * 9000 + "ready",
    )
    assert (escaped, len(long) > 1) == ("[secret]", True)


def test_a_stop_during_a_freeze_still_ends_it_with_sigterm(tmp_path, monkeypatch):
    async def scenario():
        launcher = Launcher(LaunchRecords(tmp_path / "running", 5), Confinement())
        script = "trap 'sleep 1; exit 0' TERM; echo ready; while :; do sleep 0.1; done"
        child = await launched(launcher, tmp_path, script)
        await asyncio.gather(child.freeze(), child.stop())
        return child.exited.result()

    def frozen_slowly(tree):
        time.sleep(0.5)
        return Frozen(tree)

    monkeypatch.setattr("carlos.base.process.child.Frozen", frozen_slowly)
    assert asyncio.run(scenario()) == 0


def test_a_job_that_resumes_a_frozen_app_leaves_it_frozen(tmp_path):
    async def scenario():
        launcher = Launcher(LaunchRecords(tmp_path / "running", 5), Confinement())
        environment = Environment({"PATH": os.environ["PATH"]})
        child = launcher.launch(Launch(["sleep", "300"], tmp_path, environment, len, owner="app"))
        stat = Path(f"/proc/{await child.pid()}/stat")
        try:
            await asyncio.to_thread(until, lambda: "(sleep)" in stat.read_text(), "its start")
            writers = launcher.groups_of("app")
            await child.freeze()
            resume(writers)
            launcher.end_pauses("app")
            until(lambda: ") T " in stat.read_text(), "the freeze")
            child.thaw()
            until(lambda: ") T " not in stat.read_text(), "the thaw")
        finally:
            await child.stop()

    asyncio.run(scenario())


def test_a_frozen_worker_that_a_dead_box_left_hears_its_masters_signal(tmp_path):
    async def scenario():
        worker = "trap 'touch finished; exit' USR1; echo ready; while :; do sleep 0.1; done"
        script = f"""trap 'kill -USR1 $!; wait; exit' TERM; sh -c "{worker}" & wait"""
        launcher = Launcher(LaunchRecords(tmp_path / "running", 5), Confinement())
        child = await launched(launcher, tmp_path, script)
        Frozen(child.tree)
        async with asyncio.timeout(30):  # the worker's own SIGTERM would come after 150 s
            await LaunchRecords(tmp_path / "running", 600).stop_leftovers()
        await child.stop()

    asyncio.run(scenario())
    assert (tmp_path / "finished").exists()


def test_a_server_that_accepts_but_never_answers_is_not_said_to_be_in_the_wrong_place(tmp_path):
    async def scenario():
        code = "import socket, time; s = socket.socket(socket.AF_UNIX); s.bind(path); s.listen()"
        code = f"path = '{tmp_path}/s'; {code}; print('ready', flush=True); time.sleep(300)"
        launcher = Launcher(LaunchRecords(tmp_path / "running", 5), Confinement())
        child = await launched(launcher, tmp_path, f'exec {sys.executable} -c "{code}"')
        server = SocketServer(child, Place(tmp_path / "s"), "plain", {}, "token", lambda: None)
        try:
            with pytest.raises(StartFailed, match="listens on its socket, but never answered"):
                await until_ready(server, "/", 0.1)
        finally:
            await server.stop()

    asyncio.run(scenario())
