"""Which Python a project runs on, and what a build may add to it."""

import json
import os
import platform
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.wheels import make_wheel

TOOLS = Path(__file__).parents[3] / ".tools"
OTHER = (TOOLS / "python").resolve()
SHOW = "build: python -c 'import sys; print(\"on\", sys.version.split()[0])'"

pytestmark = pytest.mark.skipif(not OTHER.is_dir(), reason="needs the Python from `make tools`")


@pytest.fixture
def version():
    return subprocess.check_output([OTHER / "bin/python", "-V"], text=True).split()[1]


@pytest.fixture
def alone(tmp_path):
    """A box's variables on a machine with no other Python, and an empty mirror of uv's."""
    return {
        "PYENV_ROOT": str(tmp_path / "pyenv"),
        "PATH": os.defpath,
        "UV_PYTHON_INSTALL_MIRROR": (tmp_path / "mirror").as_uri(),
        "UV_FIND_LINKS": str(tmp_path / "wheels"),
        "UV_NO_INDEX": "1",
    }


def test_a_python_that_the_machine_has(start_box, tmp_path, alone, version):
    (tmp_path / "pyenv/versions").mkdir(parents=True)
    (tmp_path / "pyenv/versions" / version).symlink_to(OTHER)
    make_wheel(tmp_path / "wheels", "new", {"new": ""}, python=">=3.12")
    box = start_box(env=alone)
    asking = [
        {".python-version": "# ours\r\n3.12\r\n", "requirements.txt": ""},
        {"runtime.txt": "python-3.12.0", "requirements.txt": ""},
        {"carlos.toml": 'python = "3.12"', ".python-version": "3.9"},
        {"pyproject.toml": '[project]\nname = "p"\nversion = "1"\nrequires-python = "~=3.12.0"'},
    ]
    asking += [{"requirements.txt": "new==1.0"}] * (sys.version_info < (3, 12))
    for number, files in enumerate(asking):
        shipped = box.try_cli("ship", box.project(SHOW, files=files), "--app", f"app{number}")
        assert "| on 3.12." in shipped.stderr, shipped.stderr
    box.cli("deploy", box.project(files=asking[0]), "--app", "app")
    script = "import carlos.app, sqlite3, ssl, sys; print(sys.version)"
    assert box.cli("run", "--app", "app", "--", "python", "-c", script).startswith("3.12.")


def test_a_python_is_downloaded_or_else_the_error_says_what_to_do(
    start_box, tmp_path, alone, version
):
    archive = tmp_path / "mirror/python.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz", compresslevel=0) as tar:
        for path in (
            *OTHER.glob("bin/python*"),
            *OTHER.glob("lib/libz.*"),
            OTHER / "lib/python3.12",
        ):
            is_wanted = lambda one: None if "site-packages/" in one.name else one  # noqa: E731
            tar.add(path, f"python/{path.relative_to(OTHER)}", filter=is_wanted)
    major, minor, patch = map(int, version.split("."))
    download = {"name": "cpython", "arch": {"family": platform.machine(), "variant": None}}
    download |= {"os": "linux", "libc": "gnu", "major": major, "minor": minor, "patch": patch}
    download |= {"prerelease": "", "url": archive.as_uri(), "sha256": None, "variant": None}
    key = f"cpython-{version}-linux-{platform.machine()}-gnu"
    (tmp_path / "downloads.json").write_text(json.dumps({key: download}))
    (tmp_path / "wheels").mkdir()
    del alone["UV_PYTHON_INSTALL_MIRROR"]
    box = start_box(env=alone | {"UV_PYTHON_DOWNLOADS_JSON_URL": str(tmp_path / "downloads.json")})

    def ship(wanted):
        project = box.project(SHOW, files={"carlos.toml": f'python = "{wanted}"'})
        return box.try_cli("ship", project, "--app", "app").stderr

    first = ship(version)
    assert (f"downloading Python {version}" in first, f"| on {version}" in first) == (True, True), (
        first
    )
    assert "downloading" not in ship("3.12")
    assert "the box has no Python 3.8, and could not download it; install it there" in ship("3.8")


def test_a_build_line_may_install_with_pip(start_box, tmp_path):
    box = start_box(env={"UV_OFFLINE": "1", "UV_FIND_LINKS": str(TOOLS / "wheels")})
    project = box.project("build: sh build.sh", files={"build.sh": "pip install --no-index *.whl"})
    make_wheel(project, "extra", {"extra": "V = 7"})
    box.cli("deploy", project, "--app", "app")
    assert box.cli("run", "--", "python", "-c", "import extra; print(extra.V)") == "7\n"
