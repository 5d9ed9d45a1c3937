import pytest

from carlos.control.operations.settings import AppSettings
from carlos.model.errors import BadInput
from carlos.model.project_file import ProjectFile, parse_project_file

WHOLE = r"""
app = "shop"
python = 3.10
keep = ["./db.sqlite3", 'media\uploads\', "a//b/../c"]
cache = [".next/cache"]
single_page = true
passive = ["/healthz"]
memory = "256MB"

[processes]
web = "gunicorn shop.wsgi"

[static]
"/static/" = "staticfiles/"
"/" = "./"

[env]
LOG_LEVEL = "info"
WORKERS = 2
DEBUG = false
RATE = 1.50

[schedules.digest]
cron = "0 7 * * *"
tz = "Europe/Paris"
path = "/jobs/digest"
"""


def test_every_kind_of_key_is_read_and_normalised():
    assert parse_project_file(WHOLE) == ProjectFile(
        app="shop",
        python="3.10",
        keep=["db.sqlite3", "media/uploads/", "a/c"],
        cache=[".next/cache"],
        processes={"web": "gunicorn shop.wsgi"},
        static={"/static": "staticfiles", "/": "."},
        single_page=True,
        env={"LOG_LEVEL": "info", "WORKERS": "2", "DEBUG": "false", "RATE": "1.50"},
        schedules={"digest": {"path": "/jobs/digest", "cron": "0 7 * * *", "tz": "Europe/Paris"}},
        settings={"passive": ["/healthz"], "memory": 256_000_000},
    )
    assert parse_project_file("# nothing\n") == ProjectFile()


@pytest.mark.parametrize("setting", AppSettings.model_fields)
def test_each_setting_of_apps_set_has_a_key(setting):
    with pytest.raises(BadInput, match=r"line 1 of carlos\.toml: the value is not"):
        parse_project_file(f"{setting} = {{}}")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('app = "a"\n\npasive = ["/x"]', 3, "unknown key 'pasive'; did you mean passive?"),
        ("confirm-writes = true", 1, "did you mean confirm_writes?"),
        ('[Env]\nA = "b"', 1, "did you mean env?"),
        ('[processes]\nweb = "a"\nrelase = "b"', 3, "did you mean release"),
        ('[env]\nA = "b"\nhealth = "/up"', 3, "move health above the first [table]"),
        ('[static]\n"/" = "dist"\nsingle_page = true', 3, "move single_page above"),
        ('\nenv = { A = "b", CARLOS_DB = "c" }', 2, "are the box's"),
        ('env.A = "b"\nenv.B = [1]', 2, "not text"),
        ('keep = [\n  "a",\n]\ncache = [\n  "../b",\n]', 4, "not inside the project"),
        ('keep = ["/var/data"]', 1, "not inside the project"),
        (r"keep = ['C:\data']", 1, "not inside the project"),
        ('keep = ["."]', 1, "the whole project"),
        ('keep = "media"', 1, "not a list"),
        (r'keep = ["data\new"]', 1, "write / in place of"),
        (r'keep = ["data\uploads"]', 1, "backslash"),
        ('[static]\n"/a" = "a"\n"/a/" = "b"', 3, "appears twice"),
        ('[static]\nstatic = "a"', 2, "bad URL path"),
        ('[static]\n/static = "a"', 2, "in quotes"),
        ('warm = "yes"', 1, "not true or false"),
        ("warm = True", 1, "in lower case"),
        ('memory = "2"', 1, "bad memory limit"),
        ("\napp = \u201cshop\u201d", 2, "curly quotes"),
        ('app\xa0= "shop"', 1, "no-break space"),
        ("app = shop", 1, "put text in quotes"),
        ("app: shop", 1, 'key = "value"'),
        ('app = "a"\napp = "b"\n', 2, "only once"),
        ('[schedules.a]\npath = "/"\ncron = "61 * * * *"', 3, "bad cron line"),
        ('[schedules.a]\npath = "/"\ncron = "@daily"\ntz = "Mars"', 4, "Mars"),
        ('[schedules.a]\npath = "/"\nevery = "1h"\n[schedules.b]\npath = "/"', 4, "exactly one"),
        ('[schedules.a]\nevery = "1h"', 1, "one of path and command"),
        ('[[schedules]]\nevery = "1h"', 1, "[schedules.digest]"),
    ],
)
def test_a_mistake_names_its_line_and_its_cause(text, line, words):
    with pytest.raises(BadInput) as refusal:
        parse_project_file(text)
    assert str(refusal.value).startswith(f"line {line} of carlos.toml")
    assert words in str(refusal.value)
