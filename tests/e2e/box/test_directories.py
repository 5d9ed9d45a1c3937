"""Directory releases on a real box."""

import io
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support import data
from tests.support.waiting import is_running, until
from tests.support.wheels import make_wheel


def deploy(box, project, *options):
    return box.try_cli("deploy", project, "--app", "app", *options)


def serving(start_box, *options, **project):
    box = start_box(*options)
    assert deploy(box, box.project(version="v1", **project), "--version", "v1").returncode == 0
    return box


def test_the_first_deploy_needs_no_name_and_a_build_streams_and_runs_once(start_box):
    box = start_box()
    build = f"build: echo began; until [ -e {box.directory}/go ]; do sleep 0.05; done; date > built"
    project = box.project(build, "console: x", interface="127.0.0.1").rename(box.directory / "App")
    deploying = box.start_cli("deploy", project, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert any("| began" in line for line in deploying.stderr)
    (box.directory / "go").touch()
    assert "the console: line is not started by itself" in deploying.communicate()[0]
    assert "began" not in deploy(box, project).stderr
    seen = box.get("/env").json()
    assert (Path(seen["cwd"], "built").exists(), seen["env"]["PORT"].isdecimal()) == (True, True)
    assert "cannot touch" in box.try_cli("run", "--", "touch", "more").stderr


def test_uv_heeds_the_project_and_the_box_but_nothing_above_the_data(start_box, tmp_path):
    settings = tmp_path / "config/uv"
    settings.mkdir(parents=True)
    make_wheel(settings / "wheels", "boxs", {"boxs": ""})
    (settings / "uv.toml").write_text(f"offline = true\nfind-links = ['{settings}/wheels']")
    box = start_box(env={"XDG_CONFIG_HOME": str(settings.parent)})
    own = "find-links = ['wheels']"
    declared = f"[project]\nname='p'\nversion='1'\ndependencies=['boxs', 'own']\n[tool.uv]\n{own}"
    kinds = [{"requirements.txt": "boxs\nown", "uv.toml": own}, *[{"pyproject.toml": declared}] * 2]
    build = "build: python -c 'import boxs, own' && $UV python find"
    projects = [box.project(build.replace("$UV", find_uv_bin()), files=files) for files in kinds]
    for project in projects:
        make_wheel(project / "wheels", "own", {"own": ""})
    lock = [find_uv_bin(), "lock", "--no-cache", "--python", sys.executable]
    subprocess.run(lock, cwd=projects[-1], env=box.env, check=True)
    (tmp_path / "pyproject.toml").write_text("[tool.uv.workspace]\nmembers = ['**']")
    (tmp_path / "uv.toml").write_text("required-version = '<0.1'")
    (tmp_path / ".python-version").write_text("2.7")
    for project in projects:
        box.cli("deploy", project, "--app", "app")
        box.cli("run", "--", find_uv_bin(), "--no-cache", "python", "find")


def test_deploy_warns_of_an_app_that_binds_more_than_loopback(start_box):
    box = start_box("15m", "--no-isolation")  # as then it shares the machine's network
    listen = (
        "import socket, time; s = socket.socket(); s.listen(); print(flush=True); time.sleep(99)"
    )
    result = deploy(box, box.project(web=f"{sys.executable} -c '{listen}' | (read _; ./app)"))
    assert "warning: the app listens on 0.0.0.0:" in result.stdout


def test_deploy_warns_of_an_uploaded_database_and_shows_a_refusal(start_box):
    box = serving(start_box)
    box.cli("apps", "set", "--health", "/?status=400")
    result = deploy(box, box.project(files={"db.sqlite3": ""}))
    assert "db.sqlite3 will be read-only" in result.stderr
    assert "(with status 400)" in result.stdout


BAD_PROJECTS = {
    "build": (["build: echo oops; exit 3"], "./app", "| oops\ncarlos: the build: line exited"),
    "writes": ([], "date > db.sqlite3 && ./app", "keep the database at $CARLOS_DB"),
    "migration writes": (
        ["release: date > db.sqlite3"],
        "./app",
        "keep the database at $CARLOS_DB",
    ),
    "no such command": ([], "gunicorn-x", "gunicorn-x: command not found"),
    "wrong place": ([], "CARLOS_SOCKET=$HOME/elsewhere ./app", "and listens on "),
}


@pytest.mark.parametrize("case", BAD_PROJECTS)
def test_a_bad_project_has_its_cause_named_and_the_old_version_serves_on(start_box, case):
    lines, web, cause = BAD_PROJECTS[case]
    box = serving(start_box)
    web = web.replace("$HOME", "$(dirname $CARLOS_SOCKET)")
    result = deploy(box, box.project(*lines, web=web))
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert box.get().headers["X-Carlos-Version"] == box.json("apps", "list")[0]["version"] == "v1"


def test_without_isolation_a_write_to_the_release_is_caught_all_the_same(start_box):
    box = start_box("15m", "--no-isolation")
    box.deploy()
    for project in (box.project(web="date > db; ./app"), box.project("release: date > db")):
        assert "wrote to 'db' in its release" in deploy(box, project).stderr
    assert deploy(box, box.project()).returncode == 0
    assert "Permission denied" in box.try_cli("run", "--", "touch", "more").stderr


def test_a_bad_archive_is_refused(start_box):
    box = serving(start_box)

    def refused(name, size=0, **attributes):
        member, content = tarfile.TarInfo(name), io.BytesIO()
        for key, value in {"size": size, **attributes}.items():
            setattr(member, key, value)
        content.write(member.tobuf() + bytes(1024))
        return box.api.post("/apps/app/deploy", content=content.getvalue()).json()["message"]

    assert "reaches outside" in refused("../up")
    assert "reaches outside" in refused("link", type=tarfile.SYMTYPE, linkname="../../..")
    assert "unpacks to over 1 GiB" in refused("large", 2**30 + 1)
    assert "no Procfile" in refused("other")
    assert [row["version"] for row in box.json("releases")] == ["v1"]
    assert len(list(box.data.glob("apps/*/builds/*"))) == 1


def test_a_sidecar_line_runs_while_awake(start_box):
    box = start_box("2s")
    deploy(box, box.project("sidecar: ./app sidecar run"))
    (sidecar,) = box.until_events("sidecar", answer="101")
    box.until_state("asleep")
    assert not is_running(sidecar["pid"])


def test_a_box_killed_in_a_migration_puts_the_data_back(start_box):
    box = serving(start_box, "1s")
    box.sql("CREATE TABLE notes AS SELECT 'A' AS value")
    database = Path(box.instance()["data_dir"], "app.db")
    box.until_parked()
    project = box.project('release: : > "$CARLOS_DB"; sleep 99')
    box.cli("ship", project, "--app", "app", "--version", "v2")
    box.cli("promote", "v2")
    visitor = box.connect()
    visitor.request("GET", "/", headers={"Host": "app.localhost"})
    until(lambda: database.stat().st_size == 0)
    box.stop(signal.SIGKILL)
    box = start_box()
    assert (box.get().headers["X-Carlos-Version"], data.read(database)) == ("v1", ["A"])
    assert "the migration to version v2 was interrupted" in box.cli("instances", "list")


def test_a_recovered_box_builds_again_and_opens_its_secrets(start_box, tmp_path):
    box = start_box("15m", "--store", tmp_path / "store")
    box.cli("secrets", "set", "--app", "app", "WORD=hunter2")
    deploy(box, box.project("build: mv app built", web="./built"))
    box.stop()
    key = shutil.copy(box.data / "box/secret.key", tmp_path)
    box.data.rename(tmp_path / "old")
    box = start_box("15m", "--store", tmp_path / "store", "--recover", "--key", key)
    assert box.get("/env").json()["env"]["WORD"] == "hunter2"


@pytest.mark.parametrize("swap", ["overlap", "hold"])
def test_twenty_deploys_and_rollbacks_fail_no_request_and_cut_no_tick(start_box, swap):
    box = serving(start_box, interface="127.0.0.1")
    box.cli("apps", "set", "--swap", swap)
    box.schedule(path="/tick?takes=0.4", every="1s")
    over, statuses = threading.Event(), []

    def keep_asking(method):
        while not over.wait(0.005):
            statuses.append(box.request(method, "/?takes=0.01", "body").status)

    with ThreadPoolExecutor() as pool:
        visitors = [pool.submit(keep_asking, method) for method in ("GET", "POST")]
        try:
            for number in range(2, 22):
                project = box.project(version=number, interface="127.0.0.1" * (number % 2))
                assert deploy(box, project).returncode == 0
                assert box.get().json()["version"] == number
                box.call("POST", "/apps/app/rollback")
                assert box.get().json()["version"] == "v1"
            crashing = deploy(box, box.project(broken=True))
        finally:
            over.set()
    for visitor in visitors:
        visitor.result()
    assert (crashing.returncode, "flux capacitor" in crashing.stderr) == (1, True)
    assert (set(statuses), len(statuses) > 200) == ({200}, True)
    box.cli("schedule", "rm", "--name", "job")
    box.stop()
    ticks = box.events("tick")
    assert len(ticks) == len(box.events("tick done")) == box.log.count("tick job: ok") > 5
    if swap == "hold":
        order = sorted(box.events("listening") + box.events("web stopped"), key=lambda e: e["time"])
        assert [event["kind"] for event in order] == ["listening", "web stopped"] * 42
