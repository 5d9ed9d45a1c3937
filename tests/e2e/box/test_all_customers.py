"""db query, run --all, and the preview recipe, on one box with three customers."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.box import Box, refusal

HOSTS = A, B, C = ["a.localhost", "b.localhost", "c.localhost"]
TEXTS = ["=1+1", "[red]\x1b[2J", "007", "", "! a"]
FOR_EVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """A and B sleep. C is awake, and has its rows in a WAL."""
    box = Box(tmp_path_factory.mktemp("customers?#%41")).start()
    try:
        box.cli("deploy", box.release(version="v1"), "--app=app", "--version=v1", "--no-instance")
        for host in HOSTS:
            box.call("PUT", f"/apps/app/instances/{host}")
        fill = "import os, sqlite3; db = sqlite3.connect(os.environ['CARLOS_DB']); "
        fill += "db.execute('PRAGMA journal_mode = WAL'); db.execute('CREATE TABLE notes (text)'); "
        fill += "db.execute('INSERT INTO notes VALUES (?)', [os.environ['CARLOS_HOST']]); "
        fill += "db.commit(); os._exit(0)"
        box.cli("run", "--all", "--", sys.executable, "-Sc", fill)
        box.cli(
            "run",
            "--host",
            C,
            "--",
            sys.executable,
            "-Sc",
            fill.replace("TABLE notes", "TABLE own"),
        )
        for host in (A, B):
            box.until_parked(host)
        yield box
    finally:
        box.stop()
    assert "Traceback" not in box.log


def states(box):
    return [box.instance(host)["state"] for host in HOSTS]


def files_of(box, host):
    found = Path(box.instance(host)["data_dir"]).rglob("*")
    return {path.name: (path.stat().st_ctime_ns, path.stat().st_size) for path in found}


def query(box, sql, *options):
    return box.try_cli("db", "query", "--app", "app", *options, sql)


def test_a_query_reads_sleepers_and_the_awake_and_touches_nothing(box):
    before, starts = [files_of(box, host) for host in HOSTS], len(box.events("start"))
    rows = box.json("db", "query", "--all", "SELECT min(text) AS host, count(*) AS n FROM notes")
    assert rows == [{"host": host, "host_2": host, "n": 1 + (host == C)} for host in HOSTS]
    assert "app.db-wal" in before[2]
    assert [files_of(box, host) for host in HOSTS] == before
    assert (states(box), len(box.events("start"))) == (["asleep", "asleep", "awake"], starts)


def test_a_failure_is_named_and_stops_no_other(box):
    result = query(box, "SELECT count(*) AS n FROM own", "--all", "--json")
    assert (result.returncode, json.loads(result.stdout)) == (1, [{"host": C, "n": 0}])
    assert f"{A}, {B}: no such table: own" in result.stderr


def test_text_stays_text(box):
    texts = ", ".join(f"'{text}' AS \"{name}\"" for name, text in zip("@bcde", TEXTS, strict=True))
    sql = f"SELECT {texts}, -1 AS f, NULL AS g, x'00ff' AS h, 1e999 AS i"
    (row,) = json.loads(query(box, sql, "--host", A, "--json").stdout)
    assert list(row.values()) == [A, *TEXTS, -1, None, "00ff", "inf"]
    headings, cells = csv.reader(io.StringIO(query(box, sql, "--host", A, "--csv").stdout))
    assert (headings[:2], cells[1], cells[6]) == (["host", "'@"], "'=1+1", "-1")
    shown = query(box, sql, "--host", A).stdout.splitlines()[1].split()
    assert shown == [A, "=1+1", "[red]\\x1b[2J", "007", "!", "a", "-1", "NULL", "00ff", "inf"]


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("DELETE FROM notes RETURNING 1", "readonly"),
        ("SELECT 1; DELETE FROM notes", "one statement"),
        ("ATTACH '{shared}/other.db' AS other", "too many attached"),
        ("VACUUM INTO '{shared}/other.db'", "too many attached|readonly"),
        ("SELECT load_extension('nothing')", "not authorized"),
        ("BEGIN", "not a query"),
        ("", "not a query"),
        ("SELECT randomblob(900000000)", "too much memory"),
    ],
)
def test_a_query_only_reads_its_own_database(box, sql, words):
    assert re.search(words, refusal(query(box, sql.format(shared=box.shared), "--host", A)))
    assert not (box.shared / "other.db").exists()


def test_a_query_stays_in_the_data_directory(box):
    for name in ("../copy.json", "/app.db"):
        assert "not a path" in refusal(query(box, "SELECT 1", "--host", A, "--database", name))
    others = Path(box.instance(B)["data_dir"], "app.db")
    box.cli("run", "--host", C, "--", "ln", "-s", others, "link.db")
    assert "plain file" in refusal(query(box, "SELECT 1", "--host", C, "--database", "link.db"))


def test_a_query_is_bounded_in_rows_and_time(box):
    result = query(box, FOR_EVER.format("i"), "--all", "--limit", "2", "--json")
    assert [row["i"] for row in json.loads(result.stdout)] == [1, 2] * 3
    assert (result.returncode, "cut short at 2 rows" in result.stderr) == (1, True)
    slow = f"SELECT CASE WHEN min(text) = '{A}' THEN ({FOR_EVER.format('max(i)')}) END FROM notes"
    result = query(box, slow, "--all", "--timeout", "1s", "--json")
    assert [row["host"] for row in json.loads(result.stdout)] == [B, C]
    assert f"{A}: the statement took longer than 1s" in result.stderr


def test_run_all_takes_turns_names_failures_and_leaves_sleepers_asleep(box):
    turn = box.shared / "turn"
    script = f'mkdir {turn} || exit 9; cat; sleep 0.1; rmdir {turn}; [ "$CARLOS_HOST" != {B} ]'
    result = box.try_cli("run", "--all", "--parallel=1", "-i", "--", "sh", "-c", script, input="hi")
    assert (result.returncode, result.stdout) == (1, "".join(f"{host}: hi\n" for host in HOSTS))
    assert result.stderr.splitlines()[-2:] == [
        f"carlos: {B}: exited with status 1",
        "carlos: it failed on 1 of 3 instances",
    ]
    assert states(box) == ["asleep", "asleep", "awake"]
    for host in (A, B):
        box.until_parked(host)


def test_the_preview_recipe_with_an_apps_token(box):
    page = (Path(__file__).parents[3] / "docs/per-customer.md").read_text()
    opening, closing = re.findall(r"(?s)```sh\n(.*?)```", page.partition("## Preview")[2])[:2]
    token = box.cli("tokens", "create", "--app", "app").strip()
    env = {"CARLOS_CONSOLE": box.console, "CARLOS_TOKEN": token, "PR": "7"}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def run(script, version):
        script = script.replace("acme.shop.example.com", A).replace("shop.example.com", "localhost")
        project = box.project(version=version)
        subprocess.run(["sh", "-ec", script], env=env, cwd=project, check=True, timeout=120)

    for version in ("first push", "second push"):
        run(opening, version)
        assert box.get(host="pr-7.localhost").json()["version"] == version
    assert box.sql("SELECT text FROM notes", "pr-7.localhost") == [[A]]
    assert [box.instance(host)["version"] for host in HOSTS] == ["v1"] * 3
    assert re.search(r"\(pinned\).*it expires in ", box.cli("instances", "list"), re.DOTALL)
    assert "still pinned to version" in box.cli("rollback", "v1")
    run(closing, "")
    assert [row["host"] for row in box.json("instances", "list")] == HOSTS


def test_a_pin_brings_its_releases_settings_or_static_site(box):
    host, toml = "own.localhost", '[env]\nWORD = "new"\n[schedules.job]\nevery = "1d"\npath = "/"'
    box.call("PUT", f"/apps/app/instances/{host}")
    box.cli("deploy", box.project(files={"carlos.toml": toml}), "--only", host)
    words = [box.get("/env", host=each).json()["env"].get("WORD") for each in (host, C)]
    assert (words, [timer["host"] for timer in box.timers()]) == (["new", None], [host])
    (site := box.directory / "site").mkdir()
    (site / "index.html").write_text("back soon")
    box.cli("deploy", site, "--only", host)
    assert box.get(host=host).body == b"back soon"
    assert "follows its app again, on version v1" in box.cli("rollback", "--only", host)
    assert ("WORD" in box.get("/env", host=host).json()["env"], box.timers()) == (False, [])
    box.call("DELETE", f"/apps/app/instances/{host}?purge=true")


def test_a_file_that_the_box_cannot_copy_fails_only_its_instance_and_a_link_tells_nothing(box):
    result = query(box, "SELECT 1", "--all", "--database", "x" * 300)
    assert "it failed on 3 of 3 instances" in result.stderr

    (box.directory / "elsewhere.db").touch()
    (link := Path(box.instance(C)["data_dir"], "outside")).symlink_to(box.directory)
    for name in ("outside/elsewhere.db", "outside/missing.db"):
        assert f"it has no {name}" in query(box, "SELECT 1", "--host", C, "--database", name).stderr
    link.unlink()
