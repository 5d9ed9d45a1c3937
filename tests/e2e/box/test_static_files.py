"""Static sites, and an app's static paths, on a real box."""

import shutil

from tests.e2e.box.test_carlos_toml import archive
from tests.support.box import refusal


def site(box, word):
    (path := box.directory / f"site-{word}").mkdir()
    build = f"mkdir out; echo -n $WORD > out/index.html; ln -s {box.data}/box/operator-token out/t"
    lines = [f'processes.build = "{build}"', f'env.WORD = "{word}"', 'static."/" = "out"', ""]
    (path / "carlos.toml").write_text("\n".join(lines))
    return path


def deploy(box, path):
    return box.call("POST", "/apps/app/deploy", content=archive(path))


def test_a_site_deploys_rolls_back_and_is_recovered_without_a_process(start_box, tmp_path):
    box = start_box("15m", "--store", tmp_path / "store")
    assert "it answers at" in box.cli("deploy", site(box, "one"), "--app", "app")
    tag = {"If-None-Match": box.get().headers["ETag"]}
    deploy(box, site(box, "two"))
    assert (box.get(headers=tag).body, box.get("/t").status) == (b"two", 404)
    box.call("POST", "/apps/app/rollback")
    assert box.get(headers=tag).status == 304

    box.call("PUT", "/hosts/app.localhost/domains/www.localhost")
    assert box.get(host="www.localhost").body == b"one"
    box.call("PATCH", "/apps/app", json={"block": ["/index.*"]})
    assert box.get("/index%2Ehtml").status == 404
    assert " static " in box.cli("instances", "list")
    assert "it is a static site" in refusal(box.try_cli("run", "ls"))
    (used,) = box.call("GET", "/usage")["items"]
    assert (used["awake_seconds"], used["wakes"], used["requests"]) == (0, 0, 5)

    box.stop()
    key = shutil.copy(box.data / "box/secret.key", tmp_path)
    box.data.rename(tmp_path / "old")
    box = start_box("15m", "--store", tmp_path / "store", "--recover", "--key", key)
    assert (box.get(headers=tag).status, box.why()["last_wake"]) == (304, None)


def test_an_apps_static_paths_wake_nothing_and_it_can_become_a_site(start_box):
    box = start_box("1s")
    static = '[static]\n"/static" = "assets"\n"/gone" = "nowhere"'
    result = deploy(box, box.project(files={"carlos.toml": static, "assets/a.css": "css"}))
    assert [one for one in result["warnings"] if "nothing is served at /gone" in one]
    box.until_state("asleep")
    assert (box.get("/static/a.css").body, box.instance()["state"]) == (b"css", "asleep")
    assert box.get("/static/b.css").json()["target"] == "/static/b.css"

    box.call("PUT", "/apps/app/instances/app.localhost", json={"hibernate": False})
    deploy(box, site(box, "site"))
    assert box.get().body == b"site"
    box.until_state("asleep")
    box.call("POST", "/apps/app/rollback")
    assert (box.get().json()["target"], box.get("/static/a.css").body) == ("/", b"css")
