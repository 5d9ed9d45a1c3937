"""Where git ignores case, as on macOS, it may spell a tracked file differently from the disk."""

import os
import shutil
import subprocess

import pytest

from carlos.cli.selection import selected

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def repository(root, *names, ignore_case):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    (root / ".gitignore").write_text("/KEY\n")
    for arguments in (["init"], ["config", "core.ignoreCase", str(ignore_case)], ["add", "."]):
        subprocess.run(["git", *arguments], cwd=root, check=True, capture_output=True)


def files(root):
    found = (entry for entry in selected(root) if entry.is_file())
    return {os.path.relpath(os.fsdecode(entry.path), root) for entry in found} - {".gitignore"}


def test_a_file_whose_name_has_changed_only_in_case_is_uploaded(tmp_path):
    repository(tmp_path, "logo.png", "static/site.css", ignore_case=True)
    (tmp_path / "logo.png").rename(tmp_path / "Logo.png")
    (tmp_path / "static").rename(tmp_path / "Static")
    assert files(tmp_path) == {"Logo.png", "Static/site.css"}


@pytest.mark.parametrize("inside", ["", "/secret"])
def test_an_ignored_file_stays_behind_though_its_namesake_goes(tmp_path, inside):
    repository(tmp_path, f"key{inside}", f"KEY{inside}", ignore_case=False)
    assert files(tmp_path) == {f"key{inside}"}
