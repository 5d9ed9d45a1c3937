"""A second deploy of Django with one file changed, beside the work that Django itself must do."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from bench.support import TOOLS, BenchError, offline
from carlos.runtime.ports import Ports
from tests.support.box import Box

ROUNDS = 9
TARGET = 2


def main() -> None:
    env = offline()
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        root = Path(directory)
        ours, bare = (shutil.copytree(TOOLS / "projects/mysite", root / name) for name in "ab")
        with (bare / "mysite/settings.py").open("a") as settings:
            settings.write("STATIC_ROOT = BASE_DIR / 'staticfiles'\n")
        box = Box(root, env=env).start()
        try:
            box.cli("deploy", ours)
            programs = next(box.data.glob("apps/*/environments/*/bin"))
            by_hand(bare, programs)
            turns = [(deploy(box, ours), by_hand(bare, programs)) for _ in range(ROUNDS)]
        finally:
            box.stop()
    deployed, own = map(statistics.median, zip(*turns, strict=True))
    print(f"\nA second deploy of Django, the median of {ROUNDS} turns")
    print(f"  {'carlos deploy':42}{deployed:6.2f} s{deployed / own:7.2f}x")
    print(f"  {'its own collectstatic, migrate and start':42}{own:6.2f} s")
    if deployed > TARGET * own:
        raise BenchError(f"a deploy takes over {TARGET}x")


def deploy(box: Box, project: Path) -> float:
    with (project / "mysite/urls.py").open("a") as urls:
        urls.write("# changed\n")
    began = time.perf_counter()
    box.cli("deploy", project)
    return time.perf_counter() - began


def by_hand(project: Path, programs: Path) -> float:
    shutil.rmtree(project / "staticfiles", ignore_errors=True)  # as in a new release
    quiet = {"cwd": project, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    quiet["env"] = {"HOME": str(project), "PATH": os.defpath}
    address = f"127.0.0.1:{Ports().borrow()}"
    with httpx.Client(trust_env=False) as client:
        began = time.perf_counter()
        for command in ("collectstatic", "migrate"):
            manage = [programs / "python", "manage.py", command, "--noinput"]
            subprocess.run(manage, check=True, **quiet)
        start = [programs / "gunicorn", "mysite.wsgi", "--bind", address, "--threads", "8"]
        with subprocess.Popen(start, **quiet) as server:
            while not answers(client, address):
                if server.poll() is not None:
                    raise BenchError("gunicorn did not start")
                time.sleep(0.005)
            took = time.perf_counter() - began
            client.close()
            server.terminate()
    return took


def answers(client: httpx.Client, address: str) -> bool:
    try:
        return client.get(f"http://{address}/").status_code < 500
    except httpx.TransportError:
        return False
