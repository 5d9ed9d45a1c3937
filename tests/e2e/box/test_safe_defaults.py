"""With default settings no command hits the wrong target, loses data or feigns success."""

import http.client
import io
import json
import os
import pty
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support import data
from tests.support.box import Box, refusal

STATIC = f"{sys.executable} -m http.server --bind 127.0.0.1 $PORT"


def site(box, name, *lines, **files):
    path = box.directory / name
    path.mkdir(exist_ok=True)
    (path / "Procfile").write_text("\n".join([f"web: {STATIC}", *lines]))
    for file, content in files.items():
        (path / f"{file}.html").write_text(content)
    return path


def page(box, app):
    return box.get(host=f"{app}.localhost").body.decode().strip()


def answering(box, answer, *arguments):
    """Runs a command on a terminal, on which `answer` has been typed."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode() + b"\n")
    try:
        return box.try_cli(*arguments, stdin=terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_a_folder_goes_to_the_app_of_its_name_and_never_to_the_only_one(start_box):
    box = start_box()
    box.cli("deploy", site(box, "shop", index="shop"))
    assert "--app" in refusal(box.try_cli("deploy", box.release()))
    box.cli("deploy", site(box, "blog", index="blog"))
    assert (page(box, "shop"), page(box, "blog")) == ("shop", "blog")


def test_a_deploy_to_one_host_is_refused_if_others_would_get_it(start_box):
    box = start_box()
    box.cli("deploy", site(box, "shop", index="main"))
    branch = site(box, "branch", index="branch")
    refused = box.try_cli("deploy", branch, "--app", "shop", "--host", "pr-7.localhost")
    assert refused.returncode == 1
    assert (page(box, "shop"), len(box.json("releases"))) == ("main", 1)


def test_a_second_sign_up_changes_nothing(start_box):
    box = start_box()
    box.deploy()
    route, first = "/apps/app/instances/a.localhost", {"secrets": {"PASSWORD": "first"}}
    assert box.call("PUT", route, json=first)["created"]
    assert box.api.put(route, json={"secrets": {"PASSWORD": "second"}}).status_code == 409
    assert box.call("PUT", route, json=first)["created"] is False
    assert box.api.put(route, json=first, headers={"If-None-Match": "*"}).status_code == 412


def test_a_deploy_builds_again_once_the_variables_have_changed(start_box):
    box = start_box()
    folder = site(box, "shop", 'build: echo "$API" > index.html')
    box.cli("deploy", folder)
    box.cli("env", "set", "API=new")
    box.cli("deploy", folder)
    assert page(box, "shop") == "new"


def test_a_browser_drops_the_bad_page_after_a_rollback(start_box):
    box = start_box()
    box.cli("deploy", site(box, "app", index="good"))
    box.cli("deploy", site(box, "app", index="bad"))
    cached = {"If-Modified-Since": box.get().headers["Last-Modified"]}
    box.cli("rollback")
    fresh = box.get(headers=cached)
    assert (fresh.status, fresh.body) == (200, b"good")
    assert box.get(headers={"If-Modified-Since": fresh.headers["Last-Modified"]}).status == 304


def test_destroying_data_needs_a_name_and_on_a_terminal_a_yes(start_box):
    box = start_box()
    box.deploy()
    assert "name the app" in refusal(box.try_cli("apps", "delete", "--purge"))
    for command in (["apps", "delete", "app"], ["instances", "delete", "--host", "app.localhost"]):
        assert "nothing was deleted" in answering(box, "n", *command, "--purge").stderr
    assert box.get().status == 200
    assert answering(box, "n", "apps", "delete", "app", "--purge", "--yes").returncode == 0
    assert box.json("apps", "list") == []


def test_kept_data_is_listed_pulled_brought_back_and_purged_whole(start_box):
    box, host = start_box(), ("--host", "app.localhost")
    box.deploy()
    box.sql("CREATE TABLE notes AS SELECT 'first' AS value")
    first = Path(box.instance()["data_dir"])
    box.cli("instances", "delete", *host)
    assert [row["app"] for row in box.json("instances", "list", "--deleted")] == ["app"]
    box.cli("db", "pull", *host, "--out", "old.db")
    assert data.read(box.directory / "old.db") == ["first"]
    box.cli("instances", "undelete", *host)
    assert box.sql("SELECT value FROM notes") == [["first"]]
    box.cli("instances", "delete", *host)
    box.cli("instances", "create", *host)
    box.cli("instances", "delete", *host, "--purge")
    assert not first.exists()


def test_a_bare_restore_that_would_change_nothing_lists_earlier_snapshots(start_box):
    box = start_box("1s")
    box.deploy()
    box.sql("CREATE TABLE notes AS SELECT 'good' AS value")
    good = box.until_parked()["id"]
    box.sql("DELETE FROM notes")
    box.until_parked()
    said = refusal(box.try_cli("db", "restore"))
    assert "already equals" in said
    assert f"--snapshot: snapshot {good} of" in said


def test_home_is_short_and_survives_a_recovery_without_its_cache(tmp_path, start_box):
    deep, store = tmp_path / ("deep-" * 20), ("--store", tmp_path / "store")
    deep.mkdir()
    box = Box(deep, "15m", *store, shared=tmp_path / "shared").start()
    try:
        box.deploy()
        box.cli("run", "--", "sh", "-c", "mkdir ~/.cache && echo mine | tee ~/notes ~/.cache/x")
        box.cli("run", "--", sys.executable, "-c", "import multiprocessing as m; m.Manager()")
        bind = "import os, socket; socket.socket(socket.AF_UNIX).bind(os.path.expanduser('~/s'))"
        box.cli("run", "--", sys.executable, "-c", bind)
    finally:
        assert box.stop() == 0
    shutil.copy(box.data / "box" / "secret.key", tmp_path / "key")
    box = start_box("15m", *store, "--recover", "--key", tmp_path / "key")
    assert box.cli("run", "--", "sh", "-c", "cat ~/notes; ls -A ~") == "mine\nnotes\n"


def test_a_stop_that_leaves_data_unsaved_names_the_instance_and_fails(tmp_path, start_box):
    store = tmp_path / "store"
    box = start_box("15m", "--store", store)
    box.deploy()
    store.rename(tmp_path / "away")
    box.sql("CREATE TABLE notes (value)")
    assert box.stop() == 1
    assert "not in the store: 1 (app.localhost)" in box.log
    assert "saved snapshot" not in box.log


def test_a_body_with_too_many_values_is_refused_before_it_is_parsed(start_box):
    box = start_box()
    box.deploy()
    body = json.dumps({"passive": [1] * 200_000})
    for content in (body.encode(), body[:400_000].encode("utf-16")):
        refused = box.api.patch("/apps/app", content=content)
        assert refused.status_code == 413
        assert "4,000 names and values" in refused.text
    box.call("PATCH", "/apps/app/env", json={"set": {"LIST": '"a",' * 5000}})


@pytest.mark.parametrize(
    ("method", "route"),
    [
        ("PUT", "/hosts/app.localhost/data"),
        ("PUT", "/hosts/app.localhost/data?dir=true"),
        ("POST", "/apps/app/deploy"),
    ],
)
def test_an_upload_of_the_wrong_kind_is_refused_at_its_first_bytes(start_box, method, route):
    box = start_box()
    box.deploy()
    connection = http.client.HTTPConnection(box.console.removeprefix("http://"), timeout=20)
    headers = {"Authorization": f"Bearer {box.token}", "Content-Length": str(10**9)}
    connection.request(method, f"/v1/accounts/operator{route}", b"junk" * 1000, headers)
    assert connection.getresponse().status == 400
    connection.close()


def test_an_archive_of_too_many_files_is_refused(start_box):
    box = start_box()
    box.deploy()
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        tar.fileobj.write(tarfile.TarInfo("empty").tobuf() * 100_001)
    refused = box.api.put("/hosts/app.localhost/data?dir=true", content=archive.getvalue())
    assert refused.status_code == 413
    assert "over 100,000 files" in refused.text
