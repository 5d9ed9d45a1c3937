"""The commands on macOS and Windows, as far as Linux can stand in for those."""

import os
import re
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.box import refusal, run_cli

PYPROJECT = Path(__file__).parents[3] / "pyproject.toml"
NEEDED = tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"]
OF_A_BOX = {re.match(r"[\w-]+", one)[0] for one in NEEDED if "linux" in one}
MODULES_OF_A_BOX = [{"pynacl": "nacl"}.get(name, name.replace("-", "_")) for name in OF_A_BOX]
OF_UNIX = ["fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"]
NAMES_OF_UNIX = (
    "O_NOFOLLOW O_NONBLOCK O_DIRECTORY fchmod lockf fork getuid geteuid killpg mkfifo openpty uname"
)
# The libraries have their own code for Windows, which cannot load here, so they are loaded first.
WITHOUT_UNIX = f"""
import asyncio, getpass, os, shutil, signal, ssl, subprocess, sys, tempfile, webbrowser, zoneinfo
import ctypes, dotenv.parser, httpcore, httpx, rich.console, rich.progress, typer
from pydantic import BaseModel
sys.modules.update(dict.fromkeys({OF_UNIX + MODULES_OF_A_BOX}))
for name in {NAMES_OF_UNIX.split()}:
    delattr(os, name)
del signal.SIGSTOP, signal.SIGCONT, signal.SIGWINCH, signal.SIGKILL

class Platform:
    platform = "win32"
    def __getattr__(self, name):
        return getattr(sys, name)

import builtins
load = builtins.__import__
def only_for_carlos(name, scope=None, *more, **options):
    is_ours = name == "sys" and (scope or {{}}).get("__name__", "").startswith("carlos")
    return Platform() if is_ours else load(name, scope, *more, **options)
builtins.__import__ = only_for_carlos
"""
AS_ON_WINDOWS = [sys.executable, "-c", f"{WITHOUT_UNIX}\nfrom carlos.cli.main import main; main()"]


@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_the_dependencies_resolve_to_wheels(platform):
    uv = [Path(sys.executable).with_name("uv"), "pip", "compile", "--only-binary=:all:"]
    options = [f"--python-platform={platform}", f"--python={sys.executable}"]
    pins = subprocess.check_output([*uv, *options, PYPROJECT], text=True)
    names = set(re.findall(r"(?m)^([\w-]+)==", pins))
    assert ("typer" in names, "uvloop" in OF_A_BOX, names & OF_A_BOX) == (True, True, set())


def test_all_that_a_command_may_import_loads_without_unix():
    """That includes the imports inside functions, but for those that lead to a box on Linux."""
    sources = (PYPROJECT.parent / "src/carlos/cli").glob("*.py")
    lines = {f"import carlos.cli.{source.stem}": source for source in sources}
    for path in [path for path in lines.values() if path.stem not in ("serve", "login")]:
        lines |= dict.fromkeys(re.findall(r"(?m)^ +(from [\w.]+ import \w+)", path.read_text()))
    assert len(lines) > 30
    subprocess.run([sys.executable, "-c", "\n".join([WITHOUT_UNIX, *lines])], check=True)


def test_a_days_work_without_unix(start_box, tmp_path):
    box = start_box()
    env = {"XDG_CONFIG_HOME": str(tmp_path / "config"), "XDG_DATA_HOME": os.devnull}

    def try_cli(*arguments, **options):
        return run_cli(*arguments, env=env, command=AS_ON_WINDOWS, cwd=tmp_path, **options)

    def cli(*arguments, **options):
        result = try_cli(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "needs Linux" in refusal(try_cli("serve"))
    assert "auth login" in refusal(try_cli("doctor"))
    cli("auth", "login", box.console, input=box.token)
    (project := box.project()).joinpath("app").chmod(0o644)
    cli("deploy", project, "--app", "app")
    cli("secrets", "set", "WORD", input="hush")
    assert cli("run", "--", "printenv", "WORD") == "hush\n"
    with closing(sqlite3.connect(tmp_path / "mine.db")) as db:
        db.execute("CREATE TABLE notes AS SELECT 'from the laptop' AS text")
    cli("db", "import", "mine.db")
    assert "from the laptop" in cli("db", "query", "--all", "SELECT * FROM notes")
    cli("db", "pull", "--dir", "pulled")
    assert b"from the laptop" in (tmp_path / "pulled/app.db").read_bytes()
