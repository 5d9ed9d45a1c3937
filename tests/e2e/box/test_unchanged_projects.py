"""Projects that know nothing of carlos, deployed with no edit. `make tools` prepares them."""

import os
import re
import shutil
import sqlite3
import struct
import zlib
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from tests.support.npm_registry import npm_registry
from tests.support.terminal import on_a_terminal
from tests.support.waiting import until

ROOT = Path(__file__).parents[3]
TOOLS = ROOT / ".tools"
WRITTEN, GENERATED = ROOT / "tests/projects", TOOLS / "projects"
UPLOADS_BEHIND_A_LOGIN = """
from django.conf import settings
from django.conf.urls.static import serve, static
from django.contrib.auth.decorators import login_required
urlpatterns += static(settings.MEDIA_URL, login_required(serve), document_root=settings.MEDIA_ROOT)
"""

pytestmark = [
    pytest.mark.skipif(not GENERATED.is_dir(), reason="needs the projects from `make tools`"),
    pytest.mark.timeout(600),
]


class Host:
    """A box with one project, and a visitor."""

    def __init__(self, start_box, tmp_path, registry):
        self.tmp_path, self.project = tmp_path, tmp_path / "app"
        env = {
            "UV_OFFLINE": "1",
            "UV_FIND_LINKS": str(TOOLS / "wheels"),
            "NPM_CONFIG_REGISTRY": registry,
            "NPM_CONFIG_AUDIT": "false",
            "NPM_CONFIG_UPDATE_NOTIFIER": "false",
            "PATH": f"{os.environ['PATH']}:{TOOLS}/python/bin",
        }
        options = "3s", "--store", tmp_path / "store"
        self.start = lambda *more: start_box(*options, *more, env=env)
        self.box = self.start()
        self.visitor = httpx.Client(headers={"Host": "app.localhost"}, trust_env=False, timeout=400)

    def copy(self, source):
        return Path(shutil.copytree(source, self.project))

    def deploy(self):
        deploying = self.box.start_cli("deploy", self.project, stdout=-1, stderr=-2)
        output = deploying.communicate(timeout=400)[0]
        assert deploying.returncode == 0, output
        return output

    def request(self, method, path, **options):
        return self.visitor.request(method, f"http://127.0.0.1:{self.box.port}{path}", **options)

    def get(self, path="/"):
        return self.request("GET", path).raise_for_status()

    def submit(self, path, files=None, **fields):
        """Post a Django form, and return where it leads."""
        token = re.search(r'csrfmiddlewaretoken" value="(\w+)', self.get(path).text)[1]
        data = {"csrfmiddlewaretoken": token, **fields}
        response = self.request("POST", path, data=data, files=files)
        assert response.status_code == 302, re.findall(r"error[^>]*>([^<]+)", response.text)
        return response.headers["location"]

    def manage(self, *arguments):
        password = "DJANGO_SUPERUSER_PASSWORD=hunter2"
        return self.box.cli("run", "--", "env", password, "python", "manage.py", *arguments)

    def log_in(self):
        self.manage("createsuperuser", "--noinput", "--username=ada", "--email=ada@a.test")
        self.submit("/admin/login/", username="ada", password="hunter2")

    def through_a_sleep_a_deploy_and_a_recovery(self):
        yield "as written"
        self.box.until_state("asleep")
        yield "after a sleep"
        (self.project / "NEWS").write_text("a second version")
        self.deploy()
        yield "after a deploy"
        assert self.box.stop() == 0
        key = shutil.copy(self.box.data / "box/secret.key", self.tmp_path)
        self.box.data.rename(self.tmp_path / "lost")
        self.box = self.start("--recover", "--key", key)
        yield "after a recovery"


@pytest.fixture
def host(start_box, tmp_path):
    with npm_registry(TOOLS) as registry:
        host = Host(start_box, tmp_path, registry)
        with host.visitor:
            yield host


def png():
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", 2, 2, 8, 0, 0, 0, 0)
    pixels = chunk(b"IDAT", zlib.compress(b"\0\x10\x20" * 2))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + pixels + chunk(b"IEND", b"")


def test_django_with_a_procfile_for_another_host(host):
    project = host.copy(GENERATED / "mysite")
    steps = "python manage.py collectstatic --clear --noinput && gunicorn mysite.wsgi"
    (project / "Procfile").write_text(f"web: {steps} --bind 127.0.0.1:$PORT")
    settings = project / "mysite/settings.py"
    source = settings.read_text() + "STATIC_ROOT = BASE_DIR / 'collected'\n"
    settings.write_text(source + "ALLOWED_HOSTS = ['.example.com']")
    assert "ALLOWED_HOSTS lacks app.localhost" in host.deploy()
    assert host.request("GET", "/admin/login/").status_code == 400

    settings.write_text(source)
    assert "ALLOWED_HOSTS" not in host.deploy()
    assert "Django administration" in host.get("/admin/login/").text
    assert host.get("/static/admin/css/base.css").headers["content-type"].startswith("text/css")


def test_wagtail(host):
    host.copy(GENERATED / "cms")
    plan = host.deploy()
    assert "found a Wagtail project" in plan
    assert "keep     db.sqlite3 (as $CARLOS_DB), media/" in plan
    host.log_in()
    page = {"title": "Our story", "slug": "story", "action-publish": "1"}
    page |= {"comments-TOTAL_FORMS": "0", "comments-INITIAL_FORMS": "0"}
    host.submit("/admin/pages/add/home/homepage/3/", **page)
    host.submit("/admin/images/add/", {"file": ("dot.png", png())}, title="Dot")
    host.submit("/admin/documents/add/", {"file": ("pay.txt", b"salaries")}, title="Pay")
    private = "wagtail.models.CollectionViewRestriction.objects.create(collection_id=1, "
    host.manage("shell", "-c", f"import wagtail.models; {private} restriction_type='login')")
    stranger = httpx.Client(headers={"Host": "app.localhost"}, trust_env=False)

    for when in host.through_a_sleep_a_deploy_and_a_recovery():
        assert "Our story" in host.get("/story/").text, when
        thumbnail = re.search(r"/media/images/[^\"]+", host.get("/admin/images/").text)[0]
        assert host.get(thumbnail).headers["content-type"].startswith("image/")
        assert host.get("/media/original_images/dot.png").content == png()
        assert host.get("/documents/1/pay.txt").content == b"salaries"
        for path in ("/documents/1/", "/media/documents/", "/media/images/%2e%2e/documents/"):
            response = stranger.get(f"http://127.0.0.1:{host.box.port}{path}pay.txt")
            assert response.status_code in (302, 404)
        style = re.search(r"/static/wagtailadmin/css/core[^\"]+", host.get("/admin/").text)[0]
        assert host.get(style).headers["content-type"].startswith("text/css")


def test_django(host):
    project = host.copy(GENERATED / "mysite")
    with closing(sqlite3.connect(project / "db.sqlite3")) as own:
        own.execute("CREATE TABLE developers_own (x)")
    with (project / "mysite/urls.py").open("a") as urls:
        urls.write(UPLOADS_BEHIND_A_LOGIN)
    with (project / "mysite/settings.py").open("a") as settings:
        settings.write("MEDIA_URL, MEDIA_ROOT = '/media/', BASE_DIR / 'media'\n")
    (project / "media").mkdir()
    (project / "media/pay.txt").write_text("salaries")
    files = {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}
    assert "found a Django project" in host.deploy()
    assert files == {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}
    with on_a_terminal(host.box, "run", "python", "manage.py", "createsuperuser") as terminal:
        terminal.expect("Username")
        terminal.converse("ada\n", "Email")
        for keys, answer in (("\n", "Password:"), ("corr3ct-horse\n", "(again):")):
            terminal.converse(keys, answer)
        terminal.converse("corr3ct-horse\n", "created successfully")
        assert "horse" not in terminal.seen
    host.submit("/admin/login/", username="ada", password="corr3ct-horse")
    host.submit("/admin/auth/group/add/", name="editors")
    clean = "--command", "python manage.py clearsessions"
    host.box.cli("schedule", "set", "--name", "clean", "--cron", "0 3 1 1 *", *clean)
    host.box.cli("schedule", "run", "--name", "clean")
    assert until(lambda: host.box.timers()[0]["last_status"], timeout=120) == "ok"
    show = "from django.conf import settings as s; print(s.DEBUG, s.SECRET_KEY)"
    key = host.box.cli("run", "--", "printenv", "CARLOS_INSTANCE_KEY")
    assert host.manage("shell", "-c", show).endswith(f"False {key}")
    assert host.request("GET", "/media/pay.txt").status_code == 404
    assert "DEBUG" not in host.request("GET", "/nowhere").text

    for when in host.through_a_sleep_a_deploy_and_a_recovery():
        assert "editors" in host.get("/admin/auth/group/").text, when
        assert "body" in host.get("/static/admin/css/base.css").text
    host.box.cli("db", "pull", "--host", "app.localhost", "--out", host.tmp_path / "pulled.db")
    with closing(sqlite3.connect(host.tmp_path / "pulled.db")) as pulled:
        tables = {name for (name,) in pulled.execute("SELECT name FROM sqlite_master")}
    assert ("auth_group" in tables, "developers_own" in tables) == (True, False)


def test_django_with_a_procfile(host):
    project = host.copy(GENERATED / "mysite")
    (project / "Procfile").write_text("web: gunicorn mysite.wsgi")
    (project / "db.sqlite3").write_text("the developer's own, which is no database")
    assert "your own db.sqlite3 is not used" in host.deploy()
    host.log_in()
    assert "body" in host.get("/static/admin/css/base.css").text


def test_flask(host):
    host.copy(WRITTEN / "blog")
    assert "keep     instance/, logs/" in host.deploy()
    host.request("POST", "/", data={"text": "hello"})
    for when in host.through_a_sleep_a_deploy_and_a_recovery():
        assert host.get().json() == ["hello"], when


def test_fastapi(host):
    host.copy(WRITTEN / "heroes")
    assert "uvicorn main:app" in host.deploy()
    host.request("POST", "/?name=Ada")
    for when in host.through_a_sleep_a_deploy_and_a_recovery():
        assert host.get().json() == ["Ada"], when


def test_streamlit(host, browser):
    def visit():
        page = browser.new_page()
        page.set_default_timeout(300_000)
        page.goto(f"http://app.localhost:{host.box.port}")
        return page

    host.copy(WRITTEN / "visits")
    assert "found a Streamlit app" in host.deploy()
    with closing(visit()) as page:
        page.get_by_role("button", name="Sign").click()
        page.get_by_text("signed by 1").wait_for()
    for when in host.through_a_sleep_a_deploy_and_a_recovery():
        with closing(visit()) as page:
            assert page.get_by_text("signed by").inner_text() == "signed by 1", when


def test_radicale_with_poetry(host):
    host.copy(WRITTEN / "calendars")
    assert "keep     collections/" in host.deploy()
    host.visitor.auth = ("me", "any")
    event = (
        "BEGIN:VCALENDAR\nVERSION:2.0\nBEGIN:VEVENT\nUID:1\nDTSTAMP:20300101T000000Z\n"
        "DTSTART:20300101T000000Z\nSUMMARY:party\nEND:VEVENT\nEND:VCALENDAR\n"
    )
    host.request("MKCALENDAR", "/me/diary/").raise_for_status()
    host.request("PUT", "/me/diary/1.ics", content=event).raise_for_status()
    for when in host.through_a_sleep_a_deploy_and_a_recovery():
        assert "SUMMARY:party" in host.get("/me/diary/1.ics").text, when


def test_datasette_with_a_bundled_database_in_wal_mode(host):
    host.project.mkdir()
    (host.project / "requirements.txt").write_text("datasette")
    with closing(sqlite3.connect(host.project / "trees.db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 'oak' AS name")
        host.deploy()  # with the row still in the WAL
    assert host.get("/trees/t.json?_shape=array").json()[0]["name"] == "oak"


def test_express_from_its_generator(host):
    project = host.copy(GENERATED / "express")
    (project / "package-lock.json").unlink()
    assert "installing package.json: npm install" in host.deploy()
    assert "Welcome to Express" in host.get().text
    missing = host.request("GET", "/nowhere")
    assert (missing.status_code, "node_modules" in missing.text) == (404, False)


def test_express_with_uploads(host):
    host.copy(GENERATED / "guestbook")
    assert "keep     entries.json, uploads/" in host.deploy()
    host.request("POST", "/", data={"text": "hello"}, files={"photo": ("a.png", png())})
    for when in host.through_a_sleep_a_deploy_and_a_recovery():
        (entry,) = host.get().json()
        assert (entry["text"], host.get(entry["photo"]).content) == ("hello", png()), when


def test_vite(host):
    host.copy(GENERATED / "vite")
    host.box.cli("env", "set", "--app", "app", "NODE_ENV=production")
    assert "static   / from dist" in host.deploy()
    host.visitor.headers["Accept"] = "text/html"
    for when in host.through_a_sleep_a_deploy_and_a_recovery():
        script = re.search(r"/assets/[^\"]+\.js", host.get("/some/route").text)[0]
        assert "javascript" in host.get(script).headers["content-type"], when
        assert host.box.why()["last_wake"] is None


def test_a_folder_of_html(host):
    (host.project / "about").mkdir(parents=True)
    for page in ("index.html", "about/index.html"):
        (host.project / page).write_text(f"<h1>{page}</h1>")
    assert "found a folder of HTML" in host.deploy()
    assert host.get("/about/").text == "<h1>about/index.html</h1>"
