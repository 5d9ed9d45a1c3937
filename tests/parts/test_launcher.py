import asyncio
import os
import shutil

from carlos.process import Launch, Launcher
from carlos.process.output import FILE_BYTES
from tests.support.waiting import is_running


async def launched(launcher, directory, script):
    spec = Launch(["sh", "-c", script], directory, {"PATH": os.defpath}, directory / "output")
    child = launcher.launch(spec)
    async with asyncio.timeout(30):
        while not child.last_output().endswith("ready"):
            await asyncio.sleep(0.01)
    return child


def test_what_ignores_sigterm_is_killed(tmp_path):
    async def scenario():
        script = "trap '' TERM; sleep 300 & echo $! ready; wait"
        child = await launched(Launcher(tmp_path / "running", 0.2), tmp_path, script)
        await child.stop()
        return child

    child = asyncio.run(scenario())
    assert child.exited.result() == -9
    assert not is_running(child.last_output().split()[0])
    assert list((tmp_path / "running").iterdir()) == []


def test_a_copy_of_the_ledger_stops_nothing(tmp_path):
    async def scenario():
        script = "echo $$ ready; exec sleep 300"
        child = await launched(Launcher(tmp_path / "running", 5), tmp_path, script)
        shutil.copytree(tmp_path / "running", tmp_path / "copy")
        await Launcher(tmp_path / "copy", 5).stop_leftovers()
        assert is_running(child.last_output().split()[0])
        await Launcher(tmp_path / "running", 5).stop_leftovers()
        assert not is_running(child.last_output().split()[0])
        await child.stop()

    asyncio.run(scenario())


def test_output_is_bounded_on_disk(tmp_path):
    async def scenario():
        script = f"head -c {5 * FILE_BYTES} /dev/zero; echo ready"
        await (await launched(Launcher(tmp_path / "running", 5), tmp_path, script)).stop()

    asyncio.run(scenario())
    assert (
        FILE_BYTES < sum(path.stat().st_size for path in tmp_path.glob("output*")) < 3 * FILE_BYTES
    )
