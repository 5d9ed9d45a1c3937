"""Paths in a project that belong to the instance, and what else a build passes on to it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.waiting import until

# It names none of the box's variables, and finds its files as Django does.
SERVER = """
import os, pathlib, sqlite3, http.server
HERE = pathlib.Path(__file__).resolve().parent
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def do_POST(self):
        result = eval(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()
        self.wfile.write(str(result).encode())
AT_START
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


class Site:
    def __init__(self, box):
        self.box, self.root = box, box.directory / "app"

    def deploy(self, files=None, at_start=""):
        own = {
            "Procfile": "web: python3 server.py",
            "server.py": SERVER.replace("AT_START", at_start),
        }
        for name, content in (own | (files or {})).items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(content)
        result = self.box.try_cli("deploy", self.root)
        assert result.returncode == 0, result.stderr
        return result.stderr

    def evaluate(self, expression, host="app.localhost"):
        return self.box.request("POST", "/", expression, host=host).body.decode()

    def read(self, path, host="app.localhost"):
        return self.evaluate(f"(HERE / {path!r}).exists() and (HERE / {path!r}).read_text()", host)

    def write(self, path, text, host="app.localhost"):
        assert self.evaluate(f"(HERE / {path!r}).write_text({text!r})", host) == str(len(text))


@pytest.fixture
def site(start_box):
    return Site(start_box("1s"))


@pytest.mark.parametrize("options", [[], ["--no-isolation"]], ids=["isolated", "no namespaces"])
def test_a_seed_is_given_once_and_no_two_instances_share_a_path(start_box, options):
    site = Site(start_box("1s", *options))
    toml = 'keep = ["notes.txt", "gone.txt", "static/uploads"]\ncache = ["thumbs"]'
    seeds = {"notes.txt": "seed", "gone.txt": "seed", "static/uploads/a": "seed", "static/b": "1"}
    site.deploy({"carlos.toml": toml, **seeds})
    site.box.cli("instances", "create", "--host", "other.localhost")
    for path in ("notes.txt", "static/uploads/a", "thumbs/a"):
        site.write(path, "mine")
    site.box.cli("run", "--host", "app.localhost", "--", "sh", "-c", 'rm "$(readlink gone.txt)"')
    assert (
        "static/b" in site.box.try_cli("run", "--host", "app.localhost", "tee", "static/b").stderr
    )

    others = [
        site.read(path, "other.localhost") for path in ("notes.txt", "static/uploads/a", "thumbs/a")
    ]
    assert others == ["seed", "seed", "False"]
    site.deploy(dict.fromkeys(seeds, "2"))
    assert [site.read(path) for path in seeds] == ["mine", "False", "mine", "2"]
    site.box.until_state("asleep")
    site.box.until_parked()
    data = Path(site.box.instance()["data_dir"])
    assert ((data / "notes.txt").read_text(), list(data.rglob("thumbs"))) == ("mine", [])
    until(lambda: not list(site.box.data.glob("apps/*/builds/*/folders/*")), "no sleeper's folder")


def test_what_a_trial_start_writes_is_kept_and_stays_kept(site):
    site.root.mkdir()
    for name in ("own.db", "atlas.db"):
        with closing(sqlite3.connect(site.root / name)) as db:
            db.execute(f"CREATE TABLE {name[:-3]} (x)")
    at_start = "sqlite3.connect('own.db').execute('CREATE TABLE IF NOT EXISTS made (x)'); "
    at_start += "sqlite3.connect('atlas.db'); os.makedirs('var/files', exist_ok=True)"
    plan = site.deploy({"uploads/.gitkeep": "", "templates/.gitkeep": ""}, at_start)
    assert "keep     own.db (as $CARLOS_DB), uploads/, var/\n" in plan
    assert "atlas.db will be read-only" in plan
    tables = "sqlite3.connect('{}').execute('SELECT name FROM sqlite_master').fetchall()"
    assert site.evaluate(tables.format("own.db")) == "[('made',)]"
    assert site.evaluate(tables.format("atlas.db")) == "[('atlas',)]"
    site.write("var/files/a", "mine")

    site.deploy()
    assert (site.read("var/files/a"), site.evaluate(tables.format("own.db"))) == (
        "mine",
        "[('made',)]",
    )
    site.deploy({"carlos.toml": 'keep = ["!var"]', "var/files/a": "released"})
    assert site.read("var/files/a") == "released"


def test_a_trial_start_has_no_secret_and_no_other_database(site):
    site.box.cli("secrets", "set", "--app", "app", "TOKEN=hunter2")
    urls = "DATABASE_URL=postgres://db.test/was_sqlite", "OTHER=mysql+pymysql://db.test/real"
    site.box.cli("env", "set", "--app", "app", *urls)
    seen = site.box.shared / "seen"
    note = "os.environ['TOKEN'], os.environ['DATABASE_URL'][:6], os.environ['OTHER'][:6]"
    site.deploy(at_start=f"print({note}, file=open({str(seen)!r}, 'a'), flush=True)")
    trial, real = map(str.split, seen.read_text().splitlines())
    assert (trial[0] != "hunter2", trial[1:]) == (True, ["sqlite", "sqlite"])
    assert real == ["hunter2", "postgr", "mysql+"]


def test_a_refused_write_gives_the_line_to_add(site):
    site.deploy({"photos/logo.png": ""})
    site.box.request("POST", "/", "open('photos/new.png', 'w')")
    until(lambda: 'add to carlos.toml: keep = ["photos/"]' in site.box.cli("logs"))
    site.deploy({"carlos.toml": 'keep = ["photos/"]'})
    site.write("photos/new.png", "mine")


def test_a_link_in_the_data_leads_no_seed_out_of_it(site, tmp_path):
    site.deploy()
    site.box.cli("run", "--", "sh", "-c", f'ln -s {tmp_path} "$CARLOS_DATA_DIR/files"')
    (site.root / "carlos.toml").write_text('keep = ["files/seed.txt"]')
    (site.root / "files").mkdir()
    (site.root / "files/seed.txt").touch()
    assert site.box.try_cli("deploy", site.root).returncode == 1
    assert not (tmp_path / "seed.txt").exists()


def test_an_app_finds_what_its_build_downloaded(site):
    def deploy(version):
        build = f"mkdir -p ~/words ~/.cache/models; echo {version} | tee ~/words/a ~/words/b; "
        build += f"(echo {version}; head -c 1M /dev/zero) > ~/.cache/models/large"
        site.deploy({"Procfile": f"build: {build}\nweb: python3 server.py"})
        return site.box.cli("run", "--", "sh", "-c", "head -qn1 ~/words/* ~/.cache/models/large")

    assert deploy(1).split() == ["1", "1", "1"]
    site.box.cli("run", "--", "sh", "-c", "echo mine > ~/words/b")
    assert deploy(2).split() == ["2", "mine", "2"]


def test_a_new_app_gets_database_url_and_the_boxs_values_are_expanded(start_box):
    box = start_box()
    box.deploy()
    box.cli("env", "set", "FILES=${CARLOS_DATA_DIR}/f $CARLOS_HOST $CARLOS_NONE $HOME")
    env = box.get("/env").json()["env"]
    assert env["DATABASE_URL"] == f"sqlite:///{env['CARLOS_DB']}"
    assert env["FILES"] == f"{env['CARLOS_DATA_DIR']}/f app.localhost $CARLOS_NONE $HOME"
    box.cli("env", "set", "DATABASE_URL=mine")
    assert box.get("/env").json()["env"]["DATABASE_URL"] == "mine"
