"""Which paths a build gives to the instance, and what it says of them."""

import pytest

from carlos.base.layout import BuildPaths
from carlos.model.errors import BadInput
from carlos.model.own_paths import hint_at_refused_write, main_database, outermost, with_own_paths
from carlos.model.project_file import ProjectFile, parse_project_file
from carlos.model.records import Plan
from carlos.runtime.detection.summary import of_dropped, of_paths
from carlos.runtime.releases import finding, tree


def write(root, names, text="x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def after_a_trial(tmp_path, released, written):
    paths, copy = BuildPaths(tmp_path), tmp_path / "copy"
    write(paths.code, released)
    finding._copy_for_trial(paths.code, copy)
    before = finding._listing(copy)
    write(copy, written, "written")
    found = finding._judge(paths, before, finding._listing(copy))
    return with_own_paths(Plan(cache=found.cache), ProjectFile(), found.keep, [])


@pytest.mark.parametrize(
    ("released", "written", "keep", "cache"),
    [
        (["dist/a.js"], ["dist/a.db", "dist/uploads/a"], ["dist/a.db", "dist/uploads/"], []),
        (["dist/a.js"], ["dist/b.js", "build/a.js"], [], ["build/", "dist/b.js"]),
        (["css/a.css", "a.json"], ["css/a.css", "a.json"], ["a.json"], ["css/a.css"]),
        (["data/atlas.db"], [], [], []),
        (["data/own.db"], ["data/own.db"], ["data/"], []),
    ],
)
def test_data_is_kept_and_what_the_release_brings_is_not(tmp_path, released, written, keep, cache):
    plan = after_a_trial(tmp_path, released, written)
    assert (plan.keep, plan.cache) == (keep, cache)


def test_only_a_database_whose_folder_cannot_be_kept_later_becomes_the_main_one():
    plan, paths = Plan(manage_py="src/manage.py"), ["a.db", "src/a.db", "var/a.db"]
    assert [main_database(plan, path, [path]) for path in paths] == ["a.db", "src/a.db", None]


def test_djangos_own_folder_and_collected_files_stay_in_the_release(tmp_path):
    write(tmp_path, ["src/manage.py"])
    before = finding._listing(tmp_path)
    write(tmp_path, ["for-cdn/manifest.json", "key.txt"])
    report = finding.Found(keep=["src/", "media/"], static={"/s": "src"}, collected=["for-cdn"])
    found = finding._judge_django(tmp_path, "src/manage.py", before, report)
    assert (found.keep, found.static) == (["media/", "key.txt"], {})
    assert (tmp_path / "for-cdn/manifest.json").exists()


def test_a_file_that_a_later_release_adds_to_a_found_folder_gets_a_warning(tmp_path):
    write(tmp_path, ["db/schema.js", "logs/.gitkeep", "photos/a.png"])
    earlier = Plan(found=["db/", "logs/", "photos/"])
    plan = with_own_paths(Plan(), ProjectFile(keep=["photos/"]), [], [earlier])
    _, warning = of_paths(plan, [], finding.unasked_seeds(tmp_path, plan))
    assert warning.startswith("warning: db/schema.js belongs to the instance")
    assert 'keep = ["photos/", "!db/"]' in warning


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('keep = ["tmp/a.db"]\ncache = ["tmp/"]', "lies in a cache folder"),
        ('keep = ["app.py/a"]', "its folder is a file"),
        (f'keep = ["{"a" * 256}"]', "line 1 .* too long a name"),
    ],
    ids=["in a cache", "in a file", "too long"],
)
def test_a_path_that_cannot_be_kept_is_refused(tmp_path, toml, message):
    paths = BuildPaths(tmp_path)
    write(paths.code, ["app.py"])
    with pytest.raises(BadInput, match=message):
        tree.finish(paths, with_own_paths(Plan(), parse_project_file(toml), [], []))


@pytest.mark.parametrize(
    ("refused", "path"),
    [
        ("static/uploads/ada/a.png", "static/uploads/"),
        ("photos/2030/12/a.png", "photos/"),
        ("photos/2030", "photos/"),
        ("var/mail", "var/mail"),
        ("data/a.db", "data/a.db"),
    ],
)
def test_the_hint_is_the_whole_line_with_the_folder_that_later_writes_need(refused, path):
    plan = with_own_paths(Plan(), ProjectFile(keep=["a.db", "!db/"]), [], [])
    hint = hint_at_refused_write(f"Permission denied: '/app/{refused}'", "/app", plan)
    assert hint.endswith(f'keep = ["a.db", "!db/", "{path}"]')


def test_a_path_that_leaves_keep_gets_a_warning():
    last = with_own_paths(Plan(), ProjectFile(keep=["a/", "b/", "c/"]), ["found/"], [])
    plan = with_own_paths(Plan(), ProjectFile(keep=["a/", "!b/"]), [], [last])
    (warning,) = of_dropped(plan, last)
    assert warning.startswith("warning: c/ is no longer kept")


def test_outermost_paths():
    assert outermost(["a/b/c", "a/b", "a/b/", "a/bc", "d"]) == ["a/b/", "a/bc", "d"]
