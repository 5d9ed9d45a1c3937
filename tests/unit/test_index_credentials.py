"""Which of the machine's settings files are closed to members."""

import sys

import pytest

from carlos.runtime.releases import installers


@pytest.mark.parametrize(
    ("name", "text", "is_closed"),
    [
        ("pip/pip.conf", "[global]\nindex-url = https://me:c2VjcmV0cw==@index.example/", True),
        ("uv/uv.toml", """index-url = "https://me:it's@index.example/" """, True),
        ("pip.conf", "[global]\nindex-url=https://me:secret@index.example/", True),
        ("etc/npmrc", "//registry.example/:_authToken=secret", True),
        ("etc/npmrc", "@ours:registry=https://registry.example/\nemail=me@example.com", False),
        ("uv/uv.toml", 'index-url = "https://index.example/simple"', False),
    ],
)
def test_a_file_is_closed_if_it_holds_a_credential(monkeypatch, tmp_path, name, text, is_closed):
    for path, content in ((tmp_path / name, text), (tmp_path / "bin/node", "")):
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
    (tmp_path / "bin/node").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(installers, "find_uv_bin", lambda: "/bin/true")
    assert (tmp_path / name in installers.files_with_credentials()) is is_closed
