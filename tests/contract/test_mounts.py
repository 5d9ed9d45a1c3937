"""Thawing, against a child that has had its view to itself first."""

import subprocess
import sys

import pytest

THAW = """
import os, sys
from carlos.base.sandbox import kernel, mounts

sockets, elsewhere, plant = sys.argv[1:]
own, ids = f"{sockets}/own", (os.geteuid(), os.getegid())
processes = os.open("/proc", os.O_PATH)
mounts.take_own_view()
mounts.keep_ids("/proc/self", *ids)
(ready, tell), (until_done, done) = os.pipe(), os.pipe()
if not (child := os.fork()):
    os.close(done)
    mounts.take_own_view()
    mounts.keep_ids("/proc/self", *ids)
    kernel.call("mount", b"tmpfs", sockets.encode(), b"tmpfs", 0, None)
    if plant == "link":
        os.symlink(elsewhere, own)
    os.write(tell, b"!")
    os.read(until_done, 1)
    os._exit(0)
os.close(tell)
assert os.read(ready, 1)
try:
    mounts.make_writable_for(child, [own], [])
except OSError:
    print("refused")
print(os.listdir(own), os.listdir(elsewhere))
"""


@pytest.mark.parametrize(
    ("plant", "seen"), [("nothing", "['file'] []\n"), ("link", "refused\n[] []\n")]
)
def test_a_directory_is_made_writable_at_its_own_name_and_never_at_a_links_target(
    tmp_path, plant, seen
):
    sockets, elsewhere = tmp_path / "sockets", tmp_path / "elsewhere"
    (sockets / "own").mkdir(parents=True)
    (sockets / "own/file").touch()
    elsewhere.mkdir()
    command = [sys.executable, "-c", THAW, sockets, elsewhere, plant]
    assert subprocess.check_output(command, text=True, timeout=30) == seen
