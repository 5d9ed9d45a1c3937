"""Real projects that were written for carlos. Their packages come from `make tools`."""

import os
import re
import shutil
from pathlib import Path

import httpx
import pytest

from tests.support.waiting import until

ROOT = Path(__file__).parents[3]
EXAMPLES, PROJECTS, WHEELS = ROOT / "examples", ROOT / "tests/projects", ROOT / ".tools/wheels"

pytestmark = pytest.mark.skipif(not WHEELS.is_dir(), reason="needs the wheels from `make tools`")


@pytest.fixture
def box(start_box, tmp_path):
    for name in ("pyproject.toml", "uv.toml", ".python-version"):
        (tmp_path / name).write_text("above the data directory, so no build may heed it")
    offline = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(WHEELS)}
    return start_box("3s", env=offline)


@pytest.fixture
def visitor(box):
    url, headers = f"http://127.0.0.1:{box.port}", {"Host": "app.localhost"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as client:
        yield client


def deploy(box, project):
    result = box.try_cli("deploy", project, "--app", "app")
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stdout
    return result.stderr


def processes_of(box):
    links = Path("/proc").glob("[0-9]*/cwd")
    return [link for link in links if os.path.realpath(link).startswith(str(box.data))]


def sleep_and_lose_the_local_copy(box):
    """Leaves the next request to wake it, with the data that the store has."""
    box.until_state("asleep")
    assert (processes_of(box), box.instance()["reason"]) == ([], None)
    box.until_parked()
    shutil.rmtree(box.instance()["data_dir"])


def test_django(box, visitor, tmp_path):
    project = Path(shutil.copytree(EXAMPLES / "django", tmp_path / "project"))
    assert "static files copied" in deploy(box, project)
    assert "body" in visitor.get("/static/admin/css/base.css").raise_for_status().text
    token = re.search(r'csrfmiddlewaretoken" value="(\w+)', visitor.get("/").text)[1]
    form = {"text": "holiday", "csrfmiddlewaretoken": token}
    assert visitor.post("/", data=form, files={"file": ("a.jpg", b"photo")}).status_code == 302

    box.schedule(path="/jobs/digest", every="1d")
    sleep_and_lose_the_local_copy(box)
    box.cli("schedule", "run", "--name", "job")
    until(lambda: box.timers()[0]["last_status"] == "ok")
    assert visitor.post("/jobs/digest").status_code == 403

    (project / "notes/migrations/0002_rename.py").write_text(
        "from django.db import migrations\n"
        "class Migration(migrations.Migration):\n"
        "    dependencies = [('notes', '0001_initial')]\n"
        "    operations = [migrations.RunSQL('UPDATE notes_note SET text = upper(text)')]\n"
    )
    assert "requirements.txt is unchanged" in deploy(box, project)
    assert re.search("HOLIDAY.*DIGEST OF", visitor.get("/").text, re.DOTALL)
    assert visitor.get("/notes/1/file").content == b"photo"
    assert "[X] 0002_rename" in box.cli("run", "--", "python", "manage.py", "showmigrations")
    assert len(list(box.data.glob("apps/*/environments/*"))) == 1
    assert list(box.data.glob("apps/*/builds/*/code/notes/__pycache__/views.*.pyc"))


def test_datasette(box, visitor):
    deploy(box, EXAMPLES / "datasette")
    script = "import os, sqlite3; sqlite3.connect(os.getenv('CARLOS_DB')).execute(input())"
    box.cli("run", "-i", "--", "python", "-c", script, input="CREATE TABLE t AS SELECT 42")
    assert processes_of(box)
    sleep_and_lose_the_local_copy(box)
    assert visitor.get("/app.json?sql=select+*+from+t").json()["rows"] == [[42]]


def test_fastapi_is_woken_by_its_own_timer(box, visitor):
    deploy(box, EXAMPLES / "fastapi")
    visitor.post("/reminders", params={"text": "tea", "seconds": 10}).raise_for_status()
    assert visitor.post("/reminders/1/due").status_code == 403
    until(lambda: box.json("schedule", "history"))
    assert box.why()["last_wake"]["cause"] == "tick"
    assert visitor.get("/").json() == [{"text": "tea", "due": True}]


def test_isso(box, visitor):
    deploy(box, PROJECTS / "isso")
    visitor.post("/new?uri=/post", json={"text": "first!", "title": "Post"}).raise_for_status()
    sleep_and_lose_the_local_copy(box)
    assert "first!" in visitor.get("/?uri=/post").json()["replies"][0]["text"]


@pytest.mark.skipif(not shutil.which("npm"), reason="needs node and npm")
def test_node(box, visitor):
    deploy(box, PROJECTS / "node")
    for _ in range(2):
        assert visitor.get("/").text == "hello\n"
        box.until_state("asleep")
        assert processes_of(box) == []


@pytest.mark.parametrize("project", [PROJECTS / "flask", EXAMPLES / "django", EXAMPLES / "fastapi"])
def test_a_warm_start(box, project):
    box.cli("env", "set", "--app", "app", "A=1")
    box.cli("apps", "set", "--warm")
    deploy(box, project)
    until(lambda: box.json("apps", "list")[0]["template"]["state"] == "ready", timeout=120)
    for host in ("a.localhost", "b.localhost"):
        box.cli("instances", "create", "--host", host)
        assert box.get(host=host).status == 200
    assert box.log.count("s, warm") == 2
    for host in ("a.localhost", "b.localhost"):
        box.until_state("asleep", host)
        assert box.instance(host)["reason"] is None
    print(box.json("apps", "list"))
