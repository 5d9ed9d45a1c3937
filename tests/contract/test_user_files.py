"""Procfiles, .env files, ignore files and requirements, as people really save them."""

import subprocess
import tarfile
import tomllib

import pytest
from packaging.requirements import Requirement

from carlos.base.project import read_procfile
from carlos.cli.assignments import from_file
from carlos.cli.bars import bars
from carlos.cli.packing import pack
from carlos.model.errors import BadInput
from carlos.runtime.releases.python import requirements_of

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
    assert from_file(tmp_path / ".env") == (expected, set())


@pytest.mark.parametrize(
    "line", ["hunter2", 'A="hunter2', "A: hunter2", "hunter2!=", "A=“hunter2”"]
)
def test_a_bad_dotenv_line_is_numbered_and_never_quoted(tmp_path, line):
    with pytest.raises(BadInput, match="line 3 of") as refused:
        from_file(write(tmp_path, {".env": f"OK=1\n\n{line}\n"}) / ".env")
    assert "hunter2" not in str(refused.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "value",
    [
        *('"${NAME}"', "${NAME}s", "$NAME/x", '"$NAME <a@$NAME>"', "'${NAME}'", "${TWICE}"),
        *(r'"\${NAME}"', r"pa\$NAME", r'"C:\\${NAME}"', '"5$ or $"', "$LITERAL"),
        *("${NAME:-x}", "${EMPTY:-x}", "${EMPTY-x}", "${OTHER-x}", "${OTHER:-${NAME}}"),
    ],
)
def test_a_dotenv_is_expanded_as_bash_would(tmp_path, value):
    text = f"NAME=Old\nNAME=Notes\nEMPTY=\nTWICE=$NAME$NAME\nLITERAL='$NAME'\nA={value} # $B\nB=\n"
    by_bash = subprocess.check_output(["/bin/bash", "-c", f'{text}printf %s "$A"'], env={})
    assert from_file(write(tmp_path, {".env": text}) / ".env")[0]["A"] == by_bash.decode()


def test_a_name_that_a_dotenv_does_not_define_stays_literal(tmp_path):
    values = {"A": "${HOME}/x", "B": "pa$word$2b$12$", "PATH": "$PATH:x", "C": "${A"}
    text = "\n".join(map("=".join, values.items()))
    assert from_file(write(tmp_path, {".env": text}) / ".env")[0] == values


@pytest.mark.parametrize(
    ("text", "cause"),
    [("A=${B}\nB=1", "line 1 .* uses B"), (f"A={'a' * 60_000}\nB={'$A' * 400_000}", "too large")],
    ids=["early", "huge"],
)
def test_a_dotenv_that_cannot_be_expanded_is_refused(tmp_path, text, cause):
    with pytest.raises(BadInput, match=cause):
        from_file(write(tmp_path, {".env": text}) / ".env")


def test_which_values_of_a_dotenv_are_secrets(tmp_path):
    secret = "STRIPE_SECRET_KEY SECRET_KEY_BASE PGPASSWORD db_pass GITHUB_TOKEN APP_KEY SENTRY_DSN"
    plain = "STRIPE_PUBLISHABLE_KEY TOKEN_TTL PASSWORD_MIN_LENGTH KEYBOARD MAX_TOKENS BYPASS PWD"
    text = "".join(f"{name}=x\n" for name in f"{secret} {plain}".split())
    text += "URL=postgres://me:pw@db/x\nLOGIN=me:${db_pass}\nSITE=http://a:80/@me\nB=$SITE"
    found = from_file(write(tmp_path, {".env": text}) / ".env")[1]
    assert found == {*secret.split(), "URL", "LOGIN"}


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


@pytest.mark.parametrize(
    ("poetrys", "standard"),
    [
        ("'^1.2.3'", "a>=1.2.3,<2"),
        ("'^0.2.3'", "a>=0.2.3,<0.3"),
        ("'^0.0'", "a>=0.0,<0.1"),
        ("'~1.2.3'", "a>=1.2.3,<1.3"),
        ("'~1'", "a>=1,<2"),
        ("'~=1.2'", "a~=1.2"),
        ("'1.2.*'", "a==1.2.*"),
        ("'>= 1.2 < 1.5, != 1.3'", "a>=1.2,<1.5,!=1.3"),
        ("'^1 || ^2'", "a>=2,<3"),
        ("{version = '*', extras = ['b'], python = '<3.12'}", "a[b]; python_version < '3.12'"),
        ("[{version = '1', platform = 'linux'}]", "a==1; sys_platform == 'linux'"),
        ("{git = 'git@a.test:b/c.git', tag = 'v1'}", "a @ git+ssh://git@a.test/b/c.git@v1"),
        ("{version = '1', optional = true}", None),
    ],
)
def test_poetrys_notation(tmp_path, poetrys, standard):
    write(tmp_path, {"pyproject.toml": f"[tool.poetry.dependencies]\na = {poetrys}"})
    made = tomllib.loads(requirements_of(tmp_path, "one").inputs["pyproject.toml"])
    found = list(map(Requirement, made["project"]["dependencies"]))
    assert found == ([Requirement(standard)] if standard else [])


def test_a_release_of_the_previous_version_is_built_without_the_locks_that_it_ignored(tmp_path):
    write(tmp_path, {"Pipfile": "not TOML"})
    assert requirements_of(tmp_path, "one", is_old=True) is None
    write(tmp_path, {"pyproject.toml": "[project]\ndependencies = ['a']", "poetry.lock": "stale"})
    assert requirements_of(tmp_path, "one", is_old=True).file == "pyproject.toml"


def test_of_several_locked_versions_the_one_for_this_machine_counts(tmp_path):
    packages = [
        *("'a'\nversion='1'", "'a'\nversion='2'\npython-versions='>=4 || <3'"),
        *("'b'\nversion='1'", "'b'\nversion='2'\nmarkers={main='os_name == \"nt\"'}"),
        *("'c'\nversion='1'", "'c'\nversion='2'"),
        "'d'\nversion='1'\nsource={type='git', url='https://a.test/d', resolved_reference='f00'}",
    ]
    choices = "[{version = '1', python = '<4'}, {version = '2', python = '>=4'}]"
    files = {
        "pyproject.toml": f"[tool.poetry.dependencies]\nc = {choices}",
        "poetry.lock": "".join(f"[[package]]\nname={each}\n" for each in packages),
    }
    pins = requirements_of(write(tmp_path, files), "one").inputs["constraints.txt"]
    assert set(pins.split("\n")) == {"a ==1", "b ==1", "c ==1", "d @ git+https://a.test/d@f00"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("poetry.lock", "<<<<<<< HEAD"),
        ("pdm.lock", "[[package]]\nversion = '1'"),
        ("Pipfile.lock", "[]"),
        ("pyproject.toml", "[tool.poetry.dependencies]\na = 1"),
        ("pyproject.toml", "[tool.poetry.dependencies]\na = '^one'"),
    ],
)
def test_a_bad_lock_or_dependency_names_its_file(tmp_path, name, content):
    write(tmp_path, {"pyproject.toml": "project.dependencies = []"} | {name: content})
    with pytest.raises(BadInput, match=f"{name} .*cannot be read"):
        requirements_of(tmp_path, "one")
