"""The disk and the processor, of which no app may take the others' share."""

import os
import sys
from itertools import count
from pathlib import Path

from carlos.base.machine import total_memory
from carlos.base.process.cgroups import Cgroups
from tests.support.box import CARLOS, refusal
from tests.support.targets import NEIGHBOUR, needs_cgroups
from tests.support.waiting import until

# It has an inode for every 16 kB, as ext4 has by default.
ON_A_SMALL_DISK = """
import os, pathlib, sys
from carlos.base.sandbox import kernel, mounts
data = os.environ["CARLOS_DATA"]
mounts.take_own_users(kernel.NEW_MOUNTS)
kernel.call("mount", b"tmpfs", data.encode(), b"tmpfs", 0, b"size=400m,nr_inodes=25600")
os.mkdir(f"{data}/box")
pathlib.Path(data, "box/operator-token").write_text("token")
os.execv(sys.argv[1], sys.argv[1:])
"""
WITHOUT_END = """
import os
with open("junk", "wb") as junk:
    try:
        os.posix_fallocate(junk.fileno(), 0, 2**28 + 2**27) if {reserves} else None
    except OSError:
        pass
    block = os.urandom(2**20)
    while True:
        junk.write(os.urandom(8) + block)
"""
EMPTY_FILES = """
import itertools, os
os.mkdir("junk")
for number in itertools.count():
    open(f"junk/{number}", "w").close()
"""


def test_an_app_that_writes_without_end_loses_nobody_else_a_write(start_box, tmp_path):
    (tmp_path / "data/box").mkdir(parents=True)
    (tmp_path / "data/box/operator-token").write_text("token")
    box = start_box(command=[sys.executable, "-c", ON_A_SMALL_DISK, *CARLOS])
    box.command = CARLOS
    box.env |= {"CARLOS_CONSOLE": box.console, "CARLOS_TOKEN": "token"}
    box.deploy("neighbour")
    box.deploy()
    box.sql("CREATE TABLE notes (padding)", NEIGHBOUR)
    box.sql("CREATE TABLE stays (name)")  # a directory that is emptied would be restored
    written = count(1)

    def write():
        box.sql("INSERT INTO notes VALUES (randomblob(2000))", NEIGHBOUR)
        return next(written)

    def is_failed_for(reason):
        return write() and reason in (box.instance()["reason"] or "")

    plain, reserving = (WITHOUT_END.format(reserves=one) for one in (False, True))
    for code in (plain, reserving, EMPTY_FILES):
        hog = box.connect()
        hog.request("POST", "/python", code, {"Host": "app.localhost"})
        until(lambda: is_failed_for("while the disk had only"))
        hog.close()
        until(lambda: box.get() and is_failed_for("and the disk is short"))
        assert box.call("POST", f"/hosts/{NEIGHBOUR}/snapshots")
        box.until_uploaded(NEIGHBOUR)
        box.cli("run", "--host", "app.localhost", "--", "rm", "-r", "junk")
        if code != plain:  # the pause after each failure in a row is longer
            box.cli("restart", "--app", "app")
        until(lambda: write() and box.get().status == 200)
    assert box.sql("SELECT count(*) FROM notes", NEIGHBOUR) == [[next(written) - 1]]
    assert (box.instance(NEIGHBOUR)["reason"], box.instance(NEIGHBOUR)["data_problems"]) == (
        None,
        [],
    )


def test_an_instance_past_its_disk_limit_waits_until_that_is_raised(start_box):
    box = start_box()
    box.deploy()
    assert "bad disk limit" in refusal(box.try_cli("apps", "set", "--disk", "5"))
    assert "disk 2.0 MB" in box.cli("apps", "set", "--disk", "2MB")
    box.cli("restart")
    box.request("POST", "/?keep=large", os.urandom(3 * 10**6))
    until(lambda: "went past its disk limit of 2.0 MB" in (box.instance()["reason"] or ""))
    until(lambda: box.get() and "apps set --disk" in box.instance()["reason"])
    assert box.instance()["reason"].startswith("its files take 3")
    assert "disk 2.0 MB" in box.cli("apps", "list")
    box.cli("apps", "set", "--disk", "10MB")
    until(lambda: box.get().status == 200)


@needs_cgroups
def test_an_instance_and_its_commands_have_one_share_of_the_processor_and_memory(start_box):
    box = start_box()
    box.deploy()
    assert "bad cpu limit" in refusal(box.try_cli("apps", "set", "--cpu", "nan"))
    assert box.cli("apps", "set", "--cpu", "1.5") == "recorded for app: cpu 1.5\n"
    group = f"carlos-{box.get('/env').json()['env']['CARLOS_LAUNCH']}"
    of_a_command = box.cli("run", "--", "cat", "/proc/self/cgroup").splitlines()
    assert f"/{group}/" in next(
        line for line in of_a_command if "cpu" in line.split(":")[1].split(",")
    )
    homes = Cgroups.claim().homes
    assert Path(homes["cpu"], group, "cpu.cfs_quota_us").read_text() == "150000\n"
    most = int(Path(homes["memory"], group, "memory.limit_in_bytes").read_text())
    assert 0 <= total_memory() // 2 - most < 2**16  # it is rounded to pages
