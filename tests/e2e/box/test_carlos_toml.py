"""carlos.toml on a real box."""

import json
import subprocess

from tests.e2e.box.test_accounts import Member
from tests.support.box import refusal

FIRST = """\
app = "app"
passive = ["/healthz"]
swap = "hold"

[env]
WORD = "one"
OLD = 1

[schedules.often]
every = "5m"
path = "/tick"
"""
SECOND = """\
passive = ["/up"]
webhook = "http://127.0.0.1:9/hunter2"
[env]
WORD = "two"
TOKEN = "plain"
"""
BUILD = "build: echo $WORD > built"


def project(box, text, **options):
    return box.project(
        BUILD, files={"carlos.toml": text}, **{"web": "B=$(cat built) ./app"} | options
    )


def archive(path):
    return subprocess.check_output(["tar", "-cz", "-C", path, "."])


def settings(box):
    (app,) = box.call("GET", "/apps")["items"]
    env = {row["name"]: row["value"] for row in box.call("GET", "/apps/app/env")["items"]}
    return app["passive"], app["swap"], app["block"], app["webhook"], app["schedules"], env


def seen(box):
    env = box.get("/env").json()["env"]
    return env["B"], env["WORD"]


def test_settings_follow_the_release_and_leave_the_others_alone(start_box):
    box = start_box("15m", "--webhook-network", "127.0.0.1")
    as_on_windows = "\ufeff" + FIRST.replace("\n", "\r\n")
    said = box.cli("deploy", project(box, as_on_windows), "--version", "v1")
    assert 'carlos.toml: env.WORD = "one"\n' in said
    assert "carlos.toml: schedules.often = POST /tick, every 5m\n" in said
    assert "warning: often fires at least as often as the idle window" in said
    assert (seen(box), len(box.events("start"))) == (("one", "one"), 1)
    assert [timer["name"] for timer in box.timers()] == ["often"]

    box.call("PATCH", "/apps/app", json={"block": ["*.php"]})
    box.call("PATCH", "/apps/app/env", json={"set": {"OWN": "x"}, "secrets": {"TOKEN": "secret"}})
    first = (
        ["/healthz"],
        "hold",
        ["*.php"],
        None,
        ["often"],
        {"OLD": "1", "OWN": "x", "WORD": "one"},
    )
    second = ["/up"], "overlap", ["*.php"], "127.0.0.1", [], {"OWN": "x", "WORD": "two"}
    broken = box.api.post("/apps/app/deploy", content=archive(project(box, SECOND, web="false")))
    assert (broken.json()["code"], settings(box)) == ("start_failed", first)
    upload = archive(project(box, SECOND))
    box.call("POST", "/apps/app/releases?version=v2", content=upload)
    assert settings(box) == first

    deployed = box.call("POST", "/apps/app/deploy?version=v2", content=upload)
    assert deployed["changes"] == [
        'env.OLD is removed (it was "1")',
        'env.WORD = "two" (it was "one")',
        'passive = ["/up"] (it was ["/healthz"])',
        "schedules.often is removed (it was POST /tick, every 5m)",
        "webhook is set",
        'swap = "overlap" (it was "hold")',
    ]
    assert deployed["warnings"] == ["TOKEN in carlos.toml is not used, as a secret has that name"]
    assert (settings(box), seen(box), box.timers()) == (second, ("two", "two"), [])
    assert box.get("/env").json()["env"]["TOKEN"] == "secret"
    assert not any(b"hunter2" in path.read_bytes() for path in box.data.glob("box/*.db*"))

    assert "the next deploy undoes this" in box.cli("apps", "set", "--passive", "/x")
    again = box.call("POST", "/apps/app/deploy?version=v2", content=upload)
    assert again["changes"] == ['passive = ["/up"] (it was ["/x"])']

    box.call("POST", "/apps/app/rollback")
    assert (settings(box), seen(box)) == (first, ("one", "one"))
    assert 'carlos.toml: env.WORD = "two" (it was "one")' in box.cli("promote", "v2")
    assert settings(box) == second
    box.deploy(version="executable")
    assert settings(box) == ([], "overlap", ["*.php"], None, [], {"OWN": "x"})


def test_a_mistake_names_its_line_and_changes_nothing(start_box):
    box = start_box()
    for text, words in [
        ('app = "app"\nhelth = "/up"', "line 2 of carlos.toml: unknown key 'helth'"),
        ('\nwebhook = "http://127.0.0.1:9/"', "line 2 of carlos.toml: the webhook's address"),
        ("#" * 70_000, "carlos.toml is too large"),
    ]:
        answer = box.api.post("/apps/app/deploy", content=archive(project(box, text)))
        assert (answer.status_code, words in answer.json()["message"]) == (400, True)
    path = project(box, "")
    (path / "carlos.toml").write_text(FIRST, "utf-16")
    assert "carlos.toml is not UTF-8" in refusal(box.try_cli("deploy", path))
    (path / "carlos.toml").rename(path / "carlos.toml.txt")
    assert "only 'carlos.toml.txt'; rename it" in refusal(box.try_cli("deploy", path))
    assert box.call("GET", "/apps")["items"] == []


def test_inside_a_project_no_command_needs_the_app(start_box):
    box = start_box()
    box.deploy("other")
    box.deploy("blog")
    files = {"carlos.toml": 'app = "shop"', ".gitignore": "*.toml", "blog/index.html": ""}
    shop, owner = (
        box.project(files=files | {"carlos.toml": 'app = "shop"\nswap = "hold"'}),
        Member(box),
    )
    (blog := box.directory / "Blog" / "src").mkdir(parents=True)
    (blog.parent / "package.json").write_text("{}")

    assert "created app shop" in owner.cli("env", "set", "A=shop", cwd=shop / "blog")
    assert 'swap = "hold"' in owner.cli("deploy", ".", cwd=shop)
    assert owner.cli("run", "printenv", "A", cwd=shop / "blog") == "shop\n"
    assert "restarted blog.localhost" in owner.cli("restart", cwd=blog)
    assert "name the app" in refusal(owner.try_cli("restart", cwd=box.directory))
    assert len(json.loads(owner.cli("instances", "list", "--json", cwd=shop))) == 3
    assert "restarted other.localhost" in Member(box, "--app", "other").cli("restart", cwd=shop)
