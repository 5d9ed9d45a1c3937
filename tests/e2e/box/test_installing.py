"""The tour, and the package as users install it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import until

PROJECT = Path(__file__).parents[3]
EXAMPLES = PROJECT / "examples"


def test_the_tour_shows_a_wake_a_tick_and_a_sleep(tmp_path):
    ports = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
    command = [sys.executable, EXAMPLES / "tour.py", "--data", tmp_path / "data", *ports]
    shown = tmp_path / "shown"
    with shown.open("w") as output:
        tour = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        until(lambda: "Your turn" in shown.read_text() or tour.poll() is not None, timeout=120)
    finally:
        tour.terminate()
    assert tour.wait(60) == 0, shown.read_text()
    rest = shown.read_text()
    for line in ("waking (visitor)", "visits: 1", "waking (tick)", "count: ok", "asleep (idle)"):
        _, found, rest = rest.partition(line)
        assert found, line


def as_wheel(source):
    build = [sys.executable, "-m", "build", "--outdir", source / "dist", source]
    subprocess.run(build, check=True, capture_output=True)
    return str(*(source / "dist").glob("*.whl"))


def as_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=tests", "-c", "user.email=tests@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy the project"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    return f"git+file://{source}"


@pytest.mark.timeout(400)
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_package_serves_from_outside_the_checkout(start_box, tmp_path, package):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(PROJECT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", package(source)], check=True)
    shutil.rmtree(source)

    box = start_box(command=[venv / "bin" / "carlos"])
    box.cli("deploy", shutil.copy(EXAMPLES / "counter" / "app.py", tmp_path), "--app", "app")
    assert box.get().body == b"visits: 1, ticks: 0\n"
