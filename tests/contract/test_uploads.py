"""What a deploy uploads, with real git as the judge."""

import os
import random
import shutil
import subprocess
import tarfile

import pytest

from carlos.cli.bars import bars
from carlos.cli.packing import pack
from carlos.model.errors import CarlosError

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return tmp_path / "home"


def git(directory, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout


def write(root, *empty, **files):
    for name, content in (dict.fromkeys(empty, "") | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def rules(root, text, name=".gitignore"):
    return write(root, **{name: text})


@pytest.fixture
def repository(tmp_path):
    git(tmp_path, "init", "repository")
    return tmp_path / "repository"


@pytest.fixture
def uploaded(tmp_path):
    def names(root, *, directories=False):
        with bars() as bar:
            pack(root, tmp_path / "archive", bar)
        with tarfile.open(tmp_path / "archive") as tar:
            found = {member.name for member in tar if member.isdir() == directories}
        return {name for name in found if not name.endswith((".gitignore", ".carlosignore"))}

    return names


def test_in_a_repository_git_decides(repository, home, uploaded, capsys):
    rules(repository, "*.pem\n/site/local/\n*.log\n")
    rules(repository, "notes.txt", ".git/info/exclude")
    rules(home, "*.swp", ".config/git/ignore")
    ignored = ["key.pem", "notes.txt", "a.swp", "local/x", "logs/a.log", "new/deep/key.pem"]
    site = write(repository / "site", "ca.pem", "local/kept", "gone", *ignored, Procfile="x" * 1500)
    write(site, ".env.production", "new/deep/page")
    (site / "empty").mkdir()
    git(site, "add", "--force", "ca.pem", "local/kept", "gone", ".env.production")
    (site / "gone").unlink()
    assert uploaded(site) == {"Procfile", "ca.pem", "local/kept", "new/deep/page"}
    assert capsys.readouterr().err == "uploading 4 files, 1.5 kB\n"
    assert uploaded(site, directories=True) == {"empty", "local", "logs", "new", "new/deep"}


def test_a_submodule_or_nested_repository_has_its_own_rules(repository, uploaded):
    for name in ("module", "nested"):
        git(repository, "init", name)
        write(repository / name, "code", "key", **{".git/info/exclude": "key"})
    git(repository / "module", "add", ".")
    git(repository / "module", "commit", "-m", "first")
    git(repository, "submodule", "add", "./module")
    git(repository, "submodule", "absorbgitdirs")
    assert uploaded(repository) == {".gitmodules", "module/code", "nested/code"}


def test_an_ignored_folder_can_be_deployed_and_the_other_rules_hold(repository, uploaded):
    rules(repository, "out/\n*.pem")
    site = write(repository / "out/[my] site", "Procfile", "a/index.html", "a/key.pem")
    assert uploaded(site) == {"Procfile", "a/index.html"}
    rules(repository, "*")
    with pytest.raises(CarlosError, match="git ignores every file"):
        uploaded(site)
    assert uploaded(rules(site, "!*/\n!*.html", ".carlosignore")) == {"Procfile", "a/index.html"}


@pytest.mark.parametrize("in_repository", [True, False])
def test_carlosignore_adds_to_gits_rules(repository, uploaded, in_repository):
    rules(repository, "*.pem\ndist/\nconfig/\nvendor/\n*.log\n!.env.test")
    rules(repository, "*.psd\n!dist/\n!keep.log\n!config/a/public\n!.env.public", ".carlosignore")
    rules(repository, "/draft", "docs/.carlosignore")
    going = {"app", "dist/a/app.js", "logs/keep.log", "config/a/public", ".env.public", ".env.test"}
    staying = ["key.pem", "art.psd", "dist/a/key.pem", "config/secret", "config/a/secret"]
    write(repository, *going, *staying, "vendor/keep.log", "docs/draft", ".env.local")
    git(repository, "add", "art.psd")
    if not in_repository:
        shutil.rmtree(repository / ".git")
    assert uploaded(repository) == going


def test_a_hook_uploads_the_same(repository, uploaded, monkeypatch):
    site = write(rules(repository, "*.pem") / "site", "app", "key.pem")
    monkeypatch.setenv("GIT_DIR", ".")
    assert uploaded(site) == {"app"}


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("PATH", "git is not installed"), ("GIT_TEST_ASSUME_DIFFERENT_OWNER", "dubious ownership")],
)
def test_nothing_goes_unless_git_answers(repository, uploaded, monkeypatch, variable, cause):
    write(repository, "app")
    monkeypatch.setenv(variable, "1")
    with pytest.raises(CarlosError, match=cause):
        uploaded(repository)


def test_nothing_goes_if_git_cannot_read_the_rules(repository, uploaded):
    (write(repository, "key.pem", shared="*.pem") / ".gitignore").symlink_to("shared")
    with pytest.raises(CarlosError, match="unable to access"):
        uploaded(repository)
    (repository / ".gitignore").unlink()
    (repository / ".gitignore").write_text("*.pem", "utf-16")
    with pytest.raises(CarlosError, match="not UTF-8"):
        uploaded(repository)


def test_nothing_goes_if_carlosignore_is_in_another_encoding(repository, uploaded):
    (write(repository, "café.key") / ".carlosignore").write_text("café.key", "cp1252")
    with pytest.raises(CarlosError, match="carlosignore is not UTF-8"):
        uploaded(repository)


def test_too_many_entries_are_refused_before_any_is_packed(tmp_path, uploaded):
    many = write(tmp_path / "many", "a", "b", "c", "d")
    for number in range(100_000 - 3):
        os.link(many / "abcd"[number % 4], f"{many}/{number}")
    with pytest.raises(CarlosError, match="over 100,000 files and directories"):
        uploaded(many)
    assert not (tmp_path / "archive").exists()
    shutil.rmtree(many)


TREE = [
    *("a.py", "b.txt", "ab", "B", "é", "#a", "!a", "a b", "a ", "[a]", "]", "-", "*", "a\\", "1"),
    *("logs/.gitkeep", "logs/a.log", "logs/old/b.log", "a/b/a.py", "a/b/c/b", "a/a", "b/a/b", "z"),
]
PATTERNS = [
    *("logs/**\n!logs/.gitkeep", "*\n!*/\n!*.py", "logs/\n!logs/.gitkeep", "logs/*\n!logs/old"),
    *("/*\n!/a\n/a/*\n!/a/b", "**/b", "a/**/b", "a/**/", "**/", "**", "/**", "***/b", "a**", "*/"),
    *("a/*", "*/a", "/a", "a/", "a//", "//a", "./a", "/", "!", "\\#a", "#a", "\\!a", " a", "a  "),
    *("a\\ ", "a\\", "a\\\\", "\\*", "?", "??", "a?b", "[a-b]", "[!a]", "[^a]*", "[]]", "[z-a]"),
    *("[a", "[a-]", "[]-a]", "[\\]]", "\\[a]", "[[]a]", "a[/]a", "[[:upper:][:digit:]]", "[é]?"),
    *("[[:nope:]a]", "[[:alpha]", "[![:punct:]]", "*.PY", "\ufeff*.py\r\n*.txt\r", "a/**\\/b"),
]
PIECES = ["a", "b", "*", "*", "/", "/", "/**", "?", "[", "]", "!", "-", "\\", " ", ".py", "logs"]


@pytest.mark.parametrize("name", [".gitignore", ".carlosignore"])
def test_patterns_mean_what_they_do_to_git(repository, tmp_path, uploaded, name):
    plain, chance = write(tmp_path / "plain", *TREE), random.Random(1)
    write(repository, *TREE)

    def line():
        return chance.choice(["", "!"]) + "".join(chance.choices(PIECES, k=chance.randint(1, 4)))

    made_up = ["\n".join(line() for _ in range(6)) for _ in range(150)]
    for text in (*PATTERNS, *made_up):
        listed = git(rules(repository, text), "ls-files", "-z", "--others", "--exclude-standard")
        expected = set(listed.decode().split("\0")) - {"", ".gitignore"}
        assert uploaded(rules(plain, text, name)) == expected, text
