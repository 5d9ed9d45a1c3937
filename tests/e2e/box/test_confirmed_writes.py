"""A response waits until the store has what the app wrote before it, on a single box."""

import re
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from carlos.storage.log.entries import MOST_CONTENT
from carlos.storage.store import parse_store
from tests.support.hook import receiver
from tests.support.relay import Relay
from tests.support.waiting import until

STORE = "--store", "s3://bucket"


@pytest.fixture
def relay(minio):
    with closing(Relay(int(minio.address.rpartition(":")[2]))) as relay:
        yield relay


@pytest.fixture
def box(minio, relay, start_box):
    """It reaches the store through the relay, and its app is awake."""
    env = minio.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}"}
    box = start_box("15m", *STORE, "--webhook-network", "127.0.0.1", env=env)
    box.deploy()
    until(lambda: box.instance()["durability"] == "confirmed")
    yield box
    relay.flowing.set()


@pytest.fixture
def lose_the_box(minio, box, start_box):
    """Kills it, deletes its disk, and gives another that has started from the store."""

    def lose():
        box.kill()
        shutil.rmtree(box.data)
        return start_box("15m", *STORE, "--recover", env=minio.env)

    return lose


def python(box, script, host="app.localhost"):
    return box.request("POST", "/python", script, host=host).json()


def content(box, name, host="app.localhost"):
    return python(box, f"print(open({name!r}).read(), end='')", host)


def assert_is_whole(box):
    assert box.sql("PRAGMA integrity_check") == [["ok"]]
    assert [one for one in box.instance()["notices"] if "recovered" not in one["text"]] == []


def in_the_console(box):
    """The overview and the instance's page."""
    with httpx.Client(trust_env=False, follow_redirects=True, timeout=20) as browser:
        overview = browser.get(box.cli("console", "--no-open").strip()).text
        (path,) = re.findall(r'href="([^"]*/hosts/app.localhost)"', overview)
        return overview, browser.get(box.console + path).text


def metric(box, name):
    lines = box.api.get(f"{box.console}/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"carlos_{name} "))


@pytest.mark.parametrize("mode", ["wal", "delete", "truncate", "persist"])
def test_a_row_survives_the_loss_of_the_box_straight_after_its_answer(box, lose_the_box, mode):
    box.sql("CREATE TABLE notes (value)")
    box.sql("INSERT INTO notes VALUES ('first'), ('second')")
    script = f"""if True:
        import os, sqlite3
        db = sqlite3.connect("app.db", isolation_level=None)
        db.execute("PRAGMA journal_mode = {mode}")
        db.execute("UPDATE notes SET value = 'FIRST' WHERE rowid = 1")
        os._exit(0)  # with no checkpoint
    """
    python(box, script)
    box = lose_the_box()
    assert box.sql("SELECT * FROM notes") == [["FIRST"], ["second"]]
    assert_is_whole(box)


def test_so_does_a_file_of_an_instance_that_has_just_been_created(box, lose_the_box):
    box.call("PUT", "/apps/app/instances/new.localhost", json={})
    assert box.request("POST", "/?keep=upload", "kept", host="new.localhost").status == 200
    assert content(lose_the_box(), "upload", "new.localhost") == "kept"


def test_so_do_the_files_of_clients_that_write_at_once(box, lose_the_box):
    names = [f"file-{number}" for number in range(200)]
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda name: box.request("POST", f"/?keep={name}", name), names)
        assert {answer.status for answer in answers} == {200}
    until(lambda: box.instance()["durability"] == "confirmed")
    script = f"print(*(open(name).read() for name in {names}))"
    assert python(lose_the_box(), script).split() == names


def test_a_lost_end_of_the_log_gives_a_notice(minio, box, start_box):
    box.request("POST", "/?keep=note", "first")
    box.request("POST", "/?keep=note", "second")
    last = max((minio.directory / "bucket/instances").glob("*/log/*/*"))
    moment = int(last.name.split("_")[1])

    def recorded():
        with closing(sqlite3.connect(box.data / "box" / "catalog.db")) as catalog:
            return f'"last_entry":{moment}' in "".join(catalog.iterdump())

    until(recorded, "the catalog to hear of the last entry")
    directory = box.instance()["data_dir"]
    box.kill()
    shutil.rmtree(directory)
    parse_store("s3://bucket", minio.env).delete(
        [str(last.relative_to(minio.directory / "bucket"))]
    )
    box = start_box("15m", *STORE, env=minio.env)
    assert content(box, "note") == "first"
    assert "the log's entries up to" in box.instance()["notices"][0]["text"]


def test_after_a_recovery_a_wake_that_only_reads_stores_nothing(minio, box, start_box):
    box.sql("PRAGMA journal_mode = WAL")
    box.sql("CREATE TABLE notes AS SELECT 1")
    assert box.stop() == 0
    before = {*(minio.directory / "bucket/instances").rglob("*")}
    shutil.rmtree(box.data)
    box = start_box("15m", *STORE, "--recover", env=minio.env)
    assert (box.sql("SELECT * FROM notes"), box.stop()) == ([[1]], 0)
    assert {*(minio.directory / "bucket/instances").rglob("*")} == before


def test_a_write_through_mmap_is_found_by_the_scan(box, relay, lose_the_box):
    box.request("POST", "/?keep=mapped", "before")
    relay.seen.clear()
    python(
        box, "import mmap; file = open('mapped', 'r+b'); mmap.mmap(file.fileno(), 0)[:] = b'after!'"
    )
    until(lambda: b"/log/" in relay.seen, "the scan")
    box.until_uploaded()
    assert content(lose_the_box(), "mapped") == "after!"


def test_a_later_piece_of_a_stream_waits(box, relay, lose_the_box):
    box.open_gate("line-0")
    (visit := box.connect()).request(
        "GET", "/stream?lines=3&keep=line", headers={"Host": "app.localhost"}
    )
    assert (stream := visit.getresponse()).readline() == b"0\n"
    relay.delay = 0.2
    box.open_gate("line-1")
    assert stream.readline() == b"1\n"
    assert content(lose_the_box(), "line") == "1"


def test_a_ticks_completion_waits(box, relay):
    box.schedule(path="/tick?keep=ticked", cron="@yearly")
    relay.flowing.clear()
    box.cli("schedule", "run", "--name", "job")
    until(lambda: box.timers()[0]["last_status"] == "ok", "the tick")
    assert box.instance()["durability"] == "behind"  # so it waited until the box gave that up


def test_a_store_that_hangs_stops_no_answer_and_is_reported_until_it_is_back(
    box, relay, lose_the_box
):
    box.sql("CREATE TABLE notes (value)")
    with receiver() as hook:
        box.cli("apps", "set", "--webhook", hook.url.replace("localhost", "127.0.0.1"))
        relay.flowing.clear()
        for value in range(10):
            box.sql(f"INSERT INTO notes VALUES ({value})")
            assert box.instance()["durability"] == "behind"
        (message,) = until(lambda: hook.messages)
    assert box.cli("logs").count("it is behind") == 1
    assert (message["event"], message["host"]) == ("behind", "app.localhost")
    row = box.instance()
    assert (row["durability"], bool(row["behind_since"])) == ("behind", True)
    assert "behind since" in box.cli("instances", "list")
    overview, page = in_the_console(box)
    assert ("It is behind" in overview, "It fell behind" in page) == (True, True)
    assert (metric(box, "behind"), metric(box, "behind_seconds") > 0) == (1, True)

    relay.flowing.set()
    until(lambda: box.instance()["durability"] == "confirmed", "it to catch up by itself")
    assert "confirmed" in box.cli("instances", "list")
    overview, page = in_the_console(box)
    assert ("behind" in overview, "writes are confirmed" in page) == (False, True)
    assert (box.instance()["behind_since"], metric(box, "behind")) == (None, 0)
    assert lose_the_box().sql("SELECT count(*) FROM notes") == [[10]]


def test_a_change_too_large_for_the_log_is_behind_until_a_snapshot_has_it(box, lose_the_box):
    # A file that grows in place could reach the log in several smaller changes.
    large = "os.environ['TMPDIR'] + '/large'"
    python(box, f"import os; open({large}, 'wb').write(b'x' * {MOST_CONTENT + 1})")
    python(box, f"import os; os.rename({large}, 'large')")
    assert "it is behind" in box.cli("logs")
    until(lambda: box.instance()["durability"] == "confirmed", "it to catch up by itself")
    box.request("POST", "/?keep=after", "kept")
    box = lose_the_box()
    assert (content(box, "after"), len(content(box, "large"))) == ("kept", MOST_CONTENT + 1)


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_reading_and_idling_ask_nothing_of_the_store(box, relay, mode):
    prefix = box.instance()["id"].encode()
    box.sql(f"PRAGMA journal_mode = {mode}")
    box.sql("CREATE TABLE notes AS SELECT 1")
    assert prefix in relay.seen
    relay.seen.clear()
    for _ in range(5):
        assert box.sql("SELECT * FROM notes") == [[1]]
    # The box scans for unreported writes every ten seconds.
    assert box.request("POST", "/sql?takes=11", "SELECT * FROM notes").json() == [[1]]
    assert prefix not in relay.seen


HABITS = """
import os, shutil, sqlite3, time

def run(*statements, name="app.db"):
    db = sqlite3.connect(name, isolation_level=None, timeout=0)  # any lock would be an error
    for statement in statements:
        print(statement, db.execute(statement).fetchall())
    db.close()

run("CREATE TABLE notes (value)")
for turn, mode in enumerate(["wal", "delete", "memory", "truncate", "off", "persist"] * 4):
    run(
        f"PRAGMA journal_mode = {mode}",
        f"PRAGMA locking_mode = {'exclusive' if turn % 5 else 'normal'}",
        f"PRAGMA page_size = {1024 << turn % 4}",
        f"PRAGMA auto_vacuum = {turn % 3}",
        f"PRAGMA mmap_size = {turn % 2 << 24}",
        f"INSERT INTO notes VALUES (zeroblob({turn} * 5000))",
        "VACUUM",
        "PRAGMA wal_checkpoint(TRUNCATE)",
        "PRAGMA page_count",
    )
    shutil.copy("app.db", "copy.db")
    run("DELETE FROM notes", "VACUUM INTO 'empty.db'")
    os.replace("copy.db", "app.db")
    os.remove("empty.db")
    run("SELECT count(*) FROM notes", "SELECT name FROM sqlite_master", "PRAGMA integrity_check")
    print(sorted(name for name in os.listdir() if name != ".home"))
    time.sleep(0.1)  # so that the box reads the files several times meanwhile
"""


def test_an_app_gets_the_same_from_its_database_as_off_the_box(box, lose_the_box, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    expected = subprocess.check_output([sys.executable, "-c", HABITS], cwd=elsewhere, text=True)
    assert python(box, HABITS) == expected
    box = lose_the_box()
    assert box.sql("SELECT count(*) FROM notes") == [[24]]
    assert_is_whole(box)


def test_an_app_that_does_not_confirm_is_shown_so_and_never_waits(box, relay):
    assert "auto" in box.cli("apps", "list")
    box.cli("apps", "set", "--no-confirm-writes")
    assert "off" in box.cli("apps", "list")
    relay.flowing.clear()
    box.sql("CREATE TABLE notes (value)")
    assert (box.instance()["durability"], "it is behind" in box.cli("logs")) == ("behind", False)
