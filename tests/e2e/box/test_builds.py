"""What a build installs, and which package index it asks."""

import hashlib
import json
import os
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.box import Box
from tests.support.wheels import make_wheel

SHOW = "build: python -c 'import top, below; print(\"got\", top.V, below.V)'"


class Indexes:
    """`public` has versions 1.0, 1.5 and 2.0 of two packages, and `private` has 1.0 of the same."""

    def __init__(self, root):
        self.asked, self.hashes = [], {}
        asked = self.asked

        class Handler(SimpleHTTPRequestHandler):
            def log_message(self, *_):
                asked.append(self.path)

        for index, version in (("private", "1.0"), *(("public", v) for v in ("1.0", "1.5", "2.0"))):
            for name, needs in (("top", ["below"]), ("below", [])):
                source = {name: f"V = '{index}-{version}'"}
                wheel = make_wheel(root / index / name, name, source, version, needs)
                digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
                self.hashes[index, name, version] = digest
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root))
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.public, self.private = f"{self.url}/public", f"{self.url}/private"
        # A build that goes to any other host arrives here too, and is refused.
        proxies = {"https_proxy": self.url, "no_proxy": "127.0.0.1"}
        self.only = proxies | {name.upper(): value for name, value in proxies.items()}

    def were_asked(self):
        return {path.split("/")[1] if "/" in path else path for path in self.asked}


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "XDG_"))]:
        monkeypatch.delenv(name)
    indexes = Indexes(tmp_path / "indexes")
    threading.Thread(target=indexes.server.serve_forever, args=[0.01]).start()
    yield indexes
    indexes.server.shutdown()
    indexes.server.server_close()


def build(box, files, app="app"):
    return box.try_cli("ship", box.project(SHOW, files=files), "--app", app).stderr


def lock_of(indexes, index, more=""):
    """As Poetry and PDM write it."""
    return "".join(
        f"[[package]]\nname = '{name}'\nversion = '1.0'\n"
        f"files = [{{file = 'x', hash = 'sha256:{indexes.hashes[index, name, '1.0']}'}}]\n{more}\n"
        for name in ("top", "below")
    )


POETRY = "[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = '^3.9'\n"
PROJECT = "[project]\nname = 'p'\nversion = '1'\ndependencies = ['top (>=1.0)']\n"


@pytest.mark.parametrize("kind", ["poetry", "poetry 2", "pdm", "pipenv", "pylock"])
def test_a_lock_is_kept(start_box, indexes, kind):
    lock = lock_of(indexes, "public")
    hashes = {name: indexes.hashes["public", name, "1.0"] for name in ("top", "below")}
    pinned = {name: {"version": "==1.0", "hashes": [f"sha256:{x}"]} for name, x in hashes.items()}
    pipfile = {"_meta": {}, "default": pinned, "develop": {"missing": {"version": "==1"}}}
    pylock = "lock-version = '1.0'\ncreated-by = 'x'\n" + "".join(
        f"[[packages]]\nname = '{name}'\nversion = '1.0'\nwheels = [{{hashes = {{sha256 = '{x}'}}, "
        f"url = '{indexes.public}/{name}/{name}-1.0-py3-none-any.whl'}}]\n"
        for name, x in hashes.items()
    )
    development = "[tool.poetry.group.dev.dependencies]\nmissing = '*'"
    files = {
        "poetry": {"pyproject.toml": f"{POETRY}top = '^1.0'\n{development}", "poetry.lock": lock},
        "poetry 2": {"pyproject.toml": PROJECT, "poetry.lock": lock},
        "pdm": {"pyproject.toml": PROJECT, "pdm.lock": lock},
        "pipenv": {"Pipfile.lock": json.dumps(pipfile)},
        "pylock": {"pylock.toml": pylock},
    }[kind]
    box = start_box(env=indexes.only | {"UV_DEFAULT_INDEX": indexes.public})
    assert "got public-1.0 public-1.0" in build(box, files)
    other = {name: text.replace(hashes["below"], "0" * 64) for name, text in files.items()}
    assert "Hash mismatch" in build(box, other)


def test_poetry_without_a_lock_or_with_a_source(start_box, indexes):
    box = start_box(env=indexes.only | {"UV_DEFAULT_INDEX": indexes.public})
    project = f"{POETRY}top = '^1.0'\n[[tool.poetry.source]]\nname = 'ours'\n"
    project += f"url = '{indexes.private}'\n"
    source = f"[package.source]\ntype = 'legacy'\nurl = '{indexes.private}'\nreference = 'ours'"
    files = {"pyproject.toml": project, "poetry.lock": lock_of(indexes, "private", source)}
    assert "got private-1.0 private-1.0" in build(box, files)
    assert indexes.were_asked() == {"private"}

    explicit = project.replace("'^1.0'", "{version = '*', source = 'ours'}") + "priority='explicit'"
    assert "got private-1.0 public-2.0" in build(box, {"pyproject.toml": explicit})
    assert "got public-1.5 public-2.0" in build(box, {"pyproject.toml": f"{POETRY}top = '^1.0'"})
    behind = {"pyproject.toml": f"{POETRY}top = '^2.0'", "poetry.lock": lock_of(indexes, "public")}
    assert "unsatisfiable" in build(box, behind)


@pytest.mark.parametrize("where", ["variable", "app", "pip.conf", "extra", "uv.toml", "project"])
def test_only_the_private_index_is_asked_for_what_it_has(start_box, indexes, tmp_path, where):
    home, private = tmp_path / "data", indexes.private  # as under the systemd unit
    start_box().stop()
    conf = {
        "pip.conf": f"[global]\nindex-url = {indexes.public}\n[install]\nindex_url = {private}",
        "extra": f"[global]\nindex-url = {indexes.public}\nextra-index-url =\n  {private}",
    }
    (home / ".config/pip").mkdir(parents=True)
    (home / ".config/pip/pip.conf").write_text(
        conf.get(where, f"[global]\nindex-url = {indexes.public}\nfind-links = ~/gone")
    )
    if where == "uv.toml":
        (home / ".config/uv").mkdir()
        (home / ".config/uv/uv.toml").write_text(f"[[index]]\nurl = '{private}'\ndefault = true")
    env = {
        "HOME": str(home),
        "PIP_CONFIG_FILE": "",
        "PIP_INDEX_URL": private * (where == "variable"),
    }
    box = start_box(env=indexes.only | env)
    if where == "app":
        box.cli("secrets", "set", "--app", "app", f"PIP_INDEX_URL={private}")
    requirements = f"--index-url {private}\ntop" if where == "project" else "top"
    assert "got private-1.0 private-1.0" in build(box, {"requirements.txt": requirements})
    assert indexes.were_asked() == {"private"}
    peek = box.project(f"build: cat {home}/box/secret.key")
    assert "Permission denied" in box.try_cli("ship", peek, "--app", "app").stderr


def test_a_build_can_make_sockets_when_the_data_directory_is_deep(tmp_path):
    (deep := tmp_path / ("deep" * 25)).mkdir()
    script = """import multiprocessing, os, socket
multiprocessing.get_context("fork").Manager().shutdown()
socket.socket(socket.AF_UNIX).bind(os.path.expanduser("~/" + "s" * 50))"""
    box = Box(deep).start()
    try:
        box.cli("ship", box.project("build: python3 s.py", files={"s.py": script}), "--app", "app")
    finally:
        box.stop()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_members_build_sees_the_operators_credentials_only_if_they_are_shared(
    start_box, indexes, tmp_path, is_shared
):
    home, locked = tmp_path / "home", indexes.private.replace("//", "//me:SECRET-{}@")
    settings = {
        ".npmrc": "//registry.example/:_authToken=SECRET-npm",
        ".config/uv/uv.toml": f"extra-index-url = ['{locked.format('uv')}']",
        ".config/pip/pip.conf": f"[global]\nindex-url = {indexes.public}\n"
        f"extra-index-url = {locked.format('pip')}",
        "opt/netrc": "machine index.example password SECRET-netrc",
        "opt/pip/pip.conf": f"[install]\nfind-links = {locked.format('system')}/top",
    }
    for name, text in settings.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"{text}\n")
    env = indexes.only | {"HOME": str(home), "PIP_CONFIG_FILE": "", "NETRC": f"{home}/opt/netrc"}
    env |= {"XDG_CONFIG_DIRS": f"{home}/opt", "UV_INDEX_OURS_PASSWORD": "SECRET-variable"}
    env |= {"NPM_CONFIG_REGISTRY": f"{indexes.url}/SECRET-path/0123456789abcdef/"}
    options = ["--allow-connect", indexes.url.removeprefix("http://"), "--allow-read", home / "opt"]
    box = start_box("15m", *options, *["--share-index-credentials"] * is_shared, env=env)
    box.cli("accounts", "create", "alice")
    paths = " ".join(f"{home}/{name}" for name in settings)
    nosy = f"{SHOW}; env; cat {paths}; grep -rh SECRET- ../stand-in; true"
    project = box.project(nosy, files={"requirements.txt": "top==1.0"})
    everything = {"npm", "uv", "pip", "netrc", "system", "variable", "path"}
    for account in ("operator", "alice"):
        result = box.try_cli("--account", account, "ship", project, "--app", "app")
        has_them = is_shared or account == "operator"
        assert result.returncode == 0, result.stderr
        assert set(re.findall(r"SECRET-(\w+)", result.stderr)) == (
            everything if has_them else set()
        )
        assert ("private-1.0" if has_them else "public-1.0") in result.stderr
