"""Procfiles, .env files, ignore files and requirements, as people really save them."""

import tarfile

import pytest

from carlos.cli.assignments import from_file
from carlos.cli.bars import bars
from carlos.cli.packing import pack
from carlos.core.errors import BadInput
from carlos.releases.python import requirements_of
from carlos.system.source import read_procfile

SAVINGS = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "padded": lambda text: f"\n# note\n\n  {text.rstrip()}  ".encode(),
}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_procfile_reads_the_same(tmp_path, saving):
    text = "web: serve 'a: b' \"#é\"\nrelease:migrate\n"
    (tmp_path / "Procfile").write_bytes(SAVINGS[saving](text))
    assert read_procfile(tmp_path) == {"web": "serve 'a: b' \"#é\"", "release": "migrate"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("Procfile", b"worker: x", "no web: line"),
        ("Procfile", b"web:", "line 1 of the Procfile"),
        ("Procfile", b"web: a\nweb: b", "second web: line"),
        ("Procfile", "web: npm\xa0start".encode(), "no-break space"),
        ("Procfile", b"web: a \\\n --b", "backslash"),
        ("Procfile", "web: a".encode("utf-16"), "not UTF-8"),
        ("Procfile", b"web: " + b"a" * 70_000, "too large"),
        ("procfile.txt", b"web: a", "only 'procfile.txt'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_procfile_has_its_cause_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        read_procfile(tmp_path)


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_dotenv_reads_the_same(tmp_path, saving):
    text = """export A=1 # why\nB = "two\nlines"\nC='${A} #é'\nD=\nE=a=b#c\n"""
    (tmp_path / ".env").write_bytes(SAVINGS[saving](text))
    expected = {"A": "1", "B": "two\nlines", "C": "${A} #é", "D": "", "E": "a=b#c"}
    assert from_file(tmp_path / ".env", secret=False) == expected


@pytest.mark.parametrize(
    "line", ["hunter2", 'A="hunter2', "A: hunter2", "hunter2!=", "A=“hunter2”"]
)
def test_a_bad_dotenv_line_is_numbered_and_never_quoted(tmp_path, line):
    with pytest.raises(BadInput, match="line 3 of") as refused:
        from_file(write(tmp_path, {".env": f"OK=1\n\n{line}\n"}) / ".env", secret=False)
    assert "hunter2" not in str(refused.value).replace(str(tmp_path), "")


def packed(root):
    with bars() as bar:
        pack(root, archive := root.with_name("archive"), bar)
    with tarfile.open(archive) as tar:
        return {member.name for member in tar if not member.isdir()}, archive.read_bytes()


def test_what_is_left_out_of_an_upload(tmp_path):
    never = [
        ".env",
        ".env.local",
        "sub/.env",
        "sub/__pycache__/x",
        ".venv/x",
        "env/pyvenv.cfg",
        "__pycache__/x",
    ]
    files = dict.fromkeys([*never, "a.log", "keep.log", "dist/x", "sub/tmp", "tmp"], "")
    rules = {".gitignore": "\ufeff*.log\r\n!keep.log\r\ndist/\r\n.git*", "sub/.gitignore": "/tmp"}
    root = write(tmp_path / "project", {"Procfile": "web: x", **files, **rules})
    assert packed(root)[0] == {"Procfile", "keep.log", "tmp"}
    write(root, {".carlosignore": ".*\ntmp\nProcfile"})
    names, content = packed(root)
    assert names == {"Procfile", "keep.log"}
    (root / "keep.log").touch()
    assert packed(root)[1] == content


@pytest.mark.parametrize(
    ("before", "change", "shared"),
    [
        ({"requirements.txt": "a"}, {"app.py": "x"}, True),
        ({"requirements.txt": "a"}, {"requirements.txt": "b"}, False),
        ({"requirements.txt": "-r more/a.txt", "more/a.txt": "a"}, {"more/a.txt": "b"}, False),
        ({"requirements.txt": "a\n./vendored"}, {}, False),
        (
            {"pyproject.toml": "project.version='1'"},
            {"pyproject.toml": "project.version='2'"},
            True,
        ),
        ({"pyproject.toml": "project.dependencies=['a']"}, {"uv.lock": "x"}, False),
    ],
)
def test_which_releases_share_an_environment(tmp_path, before, change, shared):
    first = requirements_of(write(tmp_path, before), "one")
    assert (first.key == requirements_of(write(tmp_path, change), "two").key) == shared
