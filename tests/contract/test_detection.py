"""How projects are recognised from their files."""

import json

import pytest

from carlos.model.errors import BadInput
from carlos.runtime.detection.planning import plan_for
from carlos.runtime.detection.project import Project
from carlos.runtime.detection.summary import of_processes
from tests.support.box import refusal, run_cli

FLASK = "from flask import Flask\napp = Flask(__name__)"
MANAGE = "import django\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', 'shop.settings.dev')"
DJANGO = {"manage.py": MANAGE, "shop/wsgi.py": MANAGE, "shop/settings/production.py": ""}


def package(*uses, **scripts):
    return {
        "package.json": json.dumps({"scripts": scripts, "dependencies": dict.fromkeys(uses, "*")})
    }


def planned(root, files, is_new_app=True):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return plan_for(root, is_new_app=is_new_app)


@pytest.mark.parametrize(
    ("files", "web"),
    [
        (DJANGO, "gunicorn shop.wsgi:application "),
        ({f"src/{name}": text for name, text in DJANGO.items()}, "--chdir src"),
        ({**DJANGO, "shop/asgi.py": "", "requirements.txt": "channels"}, "uvicorn shop.asgi:"),
        ({"hello.py": FLASK, "tests/app.py": FLASK}, "gunicorn hello:app "),
        ({"app.py": FLASK.replace("\n", "\r\n").encode("utf-8-sig")}, "gunicorn app:app "),
        (
            {"app/__init__.py": "import flask\ndef create_app():", "wsgi.py": "x = create_app()"},
            "wsgi:x ",
        ),
        ({"src/b/__init__.py": "import flask\ndef create_app():"}, "'b:create_app()'"),
        (
            {"app/main.py": "from fastapi import x\nfrom app.db import y\napi = FastAPI()"},
            "app.main:api ",
        ),
        ({"api/main.py": "from fastapi import x\nimport db\napp = FastAPI()"}, "--app-dir api"),
        (
            {"a.py": "import streamlit", "My page.py": "import streamlit\nset_page_config"},
            "'./My page.py'",
        ),
        (package(start="nodemon src/a.js"), "node src/a.js"),
        (package(start="node a", prestart="node migrate"), "node migrate && node a"),
        (package("vite", start="node a", build="vite build"), "node a"),
        (
            package("next", start="next start", build="next build"),
            "next start --hostname 127.0.0.1",
        ),
        (package("nuxt", "vite", build="nuxt build"), "node .output/server/index.mjs"),
        (package() | {"server.js": "app.listen(port)"}, "node server.js"),
        ({"index.html": "", "server.js": "http.createServer(f).listen(port)"}, "node server.js"),
        ({"Procfile": "release: seed", "app.py": FLASK}, "gunicorn app:app "),
    ],
)
def test_how_a_server_starts(tmp_path, files, web):
    assert web in planned(tmp_path, files).processes["web"]


@pytest.mark.parametrize(
    ("files", "folder", "is_single_page"),
    [
        (package("vite", build="b") | {"vite.config.ts": "outDir: './www'"}, "www", True),
        (package("react-scripts", start="react-scripts start", build="b"), "build", True),
        (package("astro", "vite", start="astro dev", build="b"), "dist", False),
        (
            package("next", start="s", build="b") | {"next.config.js": "output: 'export'"},
            "out",
            False,
        ),
        (package("@sveltejs/adapter-auto", "@sveltejs/adapter-static", build="b"), "build", False),
        ({"index.html": "", "Dockerfile": "FROM nginx"}, ".", False),
        ({"index.html": "", "app.js": "listen(button)"}, ".", False),
        ({"README.md": "", "docs/index.html": ""}, "docs", False),
    ],
)
def test_a_site_has_no_process(tmp_path, files, folder, is_single_page):
    found = planned(tmp_path, files)
    assert "web" not in found.processes
    assert (found.plan.static, found.plan.single_page) == ({"/": folder}, is_single_page)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"Dockerfile": ""}, "Dockerfile is not used.*add a Procfile"),
        ({"index.html": "", "server.py": ""}, "its Python is no Django.*add a Procfile"),
        ({"index.html": "", "config.php": ""}, "nothing is recognised among 'config.php'"),
        (package("vite", "@sveltejs/adapter-auto", build="b"), "install -D @sveltejs/adapter-node"),
        ({"index.html": "", "api/pay.js": ""}, "add a Procfile.*to publish every file"),
        ({"index.html": "", "backend/app.py": ""}, "add a Procfile.*to publish every file"),
        (package(), "has no start script"),
        ({"package.json": json.dumps({"main": "a" * 300})}, "has no start script"),
        ({"package.json": "{,}"}, "package.json cannot be read"),
        ({"package.json": "[]"}, "package.json cannot be read"),
        ({"web/package.json": "{}"}, "deploy that folder, 'web'"),
        ({"Procfile": "worker: x"}, "no web: line"),
        ({"Procfile": "web: a", "carlos.toml": "processes.web = 'b'"}, "each have a web line"),
        ({}, "no files"),
    ],
)
def test_what_cannot_be_detected_is_named_with_what_to_add(tmp_path, files, message):
    with pytest.raises(BadInput, match=message):
        planned(tmp_path, files)


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("app.secret_key = b'x'", True),
        ("app.config['SECRET_KEY'] = 'x'", True),
        ("app.config.from_mapping(SECRET_KEY='dev')", True),
        ("app.secret_key = os.environ.get('SECRET_KEY', 'dev')", False),
    ],
)
def test_a_flask_key_in_the_source_gets_a_warning(tmp_path, line, warns):
    said = of_processes(planned(tmp_path, {"app.py": f"{FLASK}\n{line}"}))
    assert said[-1].startswith("warning: app.py sets SECRET_KEY") == warns


def test_a_link_out_of_the_project_is_not_read(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "outside").write_text("private")
    (tmp_path / "code/a.py").symlink_to(tmp_path / "outside")
    assert Project(tmp_path / "code").text("a.py") == ""


def test_a_package_json_beside_django_does_not_change_the_form_of_its_database_url(tmp_path):
    files = DJANGO | package(start="webpack") | {"Procfile": "web: x", "a.py": "CARLOS_DATA_DIR"}
    assert planned(tmp_path, files).plan.database_url == "sqlite:///$CARLOS_DB"


def test_a_lone_program_is_given_its_line(tmp_path):
    (tmp_path / "server").touch(0o755)
    assert "web: ./server --port $PORT" in refusal(run_cli("deploy", tmp_path))


@pytest.mark.parametrize(
    ("lock", "content", "line"),
    [
        ("package-lock.json", "{}", "npm ci"),
        ("yarn.lock", "# yarn lockfile v1", "yarn@1 && yarn install --frozen-lockfile"),
        ("yarn.lock", "__metadata:", "yarn install --immutable"),
        ("pnpm-lock.yaml", "lockfileVersion: '6.0'", "pnpm@8 && pnpm install --frozen-lockfile"),
        ("bun.lock", "{}", "bun install --frozen-lockfile"),
    ],
)
def test_node_packages_are_installed_by_the_tool_of_the_lock(tmp_path, lock, content, line):
    assert line in planned(tmp_path, package(start="node a") | {lock: content}).plan.node_install


def test_a_start_script_that_compiles_does_so_in_the_build(tmp_path):
    found = planned(tmp_path, package(start="tsc -p . && node dist/a"))
    assert found.processes == {"build": "tsc -p .", "web": "node dist/a"}


@pytest.mark.parametrize(
    ("uses", "name", "value"),
    [
        ("@sveltejs/adapter-node", "PROTOCOL_HEADER", "x-forwarded-proto"),
        ("fastify-cli", "FASTIFY_ADDRESS", "127.0.0.1"),
    ],
)
def test_a_node_framework_is_told_that_it_is_behind_the_edge(tmp_path, uses, name, value):
    found = planned(tmp_path, package(uses, start="a"))
    assert found.plan.env == {name: value, "NODE_ENV": "production"}


@pytest.mark.parametrize("name", ["web", "release"])
@pytest.mark.parametrize(
    ("line", "run"),
    [
        ("a && python manage.py collectstatic --no-input && b", "a && b"),
        ("python3 src/manage.py collectstatic -v 0 --noinput; b", "b"),
        ("a && ./manage.py collectstatic", "a"),
        ("python -m django collectstatic --noinput", "true"),
        ("echo manage.py collectstatic && b", "echo manage.py collectstatic && b"),
        ("django-admin collectstatic || b", "django-admin collectstatic || b"),
    ],
)
def test_static_files_are_collected_only_in_the_build(tmp_path, name, line, run):
    assert planned(tmp_path, DJANGO | {"Procfile": f"{name}: {line}"}).processes[name] == run


def test_django_gets_its_production_settings_only_where_the_box_starts_it(tmp_path):
    assert (
        planned(tmp_path, DJANGO).plan.env["DJANGO_PROJECT_SETTINGS"] == "shop.settings.production"
    )
    assert planned(tmp_path, {"Procfile": "web: gunicorn shop.wsgi"}).plan.env == {}


@pytest.mark.parametrize(("is_new_app", "source"), [(False, ""), (True, "environ['CARLOS_DB']")])
def test_a_project_that_was_written_for_carlos_is_left_as_it_is(tmp_path, is_new_app, source):
    files = DJANGO | {"Procfile": "web: gunicorn x", "requirements.txt": "gunicorn", "a.py": source}
    found = planned(tmp_path, files, is_new_app)
    assert (found.processes, found.finds_paths) == ({"web": "gunicorn x"}, False)
    assert found.plan == type(found.plan)()


@pytest.mark.parametrize(
    "files",
    [DJANGO, {"app.py": FLASK}, package("a", start="node a"), package("vite", build="vite build")],
)
def test_init_writes_a_file_that_runs_the_project_in_the_same_way(tmp_path, files):
    before = planned(tmp_path, files)
    assert run_cli("init", tmp_path).returncode == 0
    after = planned(tmp_path, {})
    assert after.file.processes == after.processes == before.processes
    assert after.plan.but(env=after.plan.env | after.file.env) == before.plan
    assert "exists already" in refusal(run_cli("init", tmp_path))
