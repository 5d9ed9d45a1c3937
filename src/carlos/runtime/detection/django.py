"""Django and Wagtail, known by their manage.py."""

import posixpath
import re
import shlex

from carlos.model.records import Plan
from carlos.runtime.detection.project import GUNICORN, UVICORN, Detected, Project

VARIABLE = "DJANGO_SETTINGS_MODULE"
SETTINGS = "carlos_django.settings"  # the box's production settings,
PROJECTS_VARIABLE = "DJANGO_PROJECT_SETTINGS"  # and where they find the project's own

_NAMED = re.compile(r"""DJANGO_SETTINGS_MODULE['"]\s*[,\]]\s*+=?\s*['"]([\w.]+)""")
_COLLECTING = re.compile(
    r"""(?:^|(?<=&&)|(?<=;)) *(?:python[\d.]* +)?(?:[\w./-]*manage\.py|django-admin|-m django)"""
    r""" +collectstatic(?: +[\w=.-]+)* *(?:&&|;|$)"""
)


def detect(project: Project) -> Detected | None:
    manages = (path for path in project.files if posixpath.basename(path) == "manage.py")
    manage = next((path for path in manages if "django" in project.text(path)), None)
    if manage is None or manage.count("/") > 2:
        return None
    folder = posixpath.dirname(manage)
    has_channels = project.lists("channels")
    entry = _entry_point(project, folder, "asgi.py" if has_channels else "wsgi.py")
    named = _NAMED.search(project.text(entry or manage)) or _NAMED.search(project.text(manage))
    settings = _for_production(project, folder, named[1]) if named else ""
    application = (
        f"{_dotted(entry, folder)}:application"
        if entry
        else "django.core.wsgi:get_wsgi_application()"
    )
    web = (UVICORN if has_channels and entry else GUNICORN).format(shlex.quote(application))
    if folder:
        web += f" {'--app-dir' if web.startswith('uvicorn') else '--chdir'} {shlex.quote(folder)}"
    migrate = f"cd {shlex.quote(folder)} && " * bool(folder) + "python manage.py migrate --noinput"
    source = project.text(posixpath.join(folder, *settings.split(".")) + ".py")
    series = re.search(r"using Django (\d+\.\d+)", source)
    plan = Plan(
        manage_py=manage,
        packages=project.unless_listed(f"django=={series[1]}.*" if series else "django")
        + ["websockets"] * has_channels,
        env={
            VARIABLE: SETTINGS,
            PROJECTS_VARIABLE: settings,
            "SECRET_KEY": "$CARLOS_INSTANCE_KEY",
            "DJANGO_SECRET_KEY": "$CARLOS_INSTANCE_KEY",
        },
    )
    kind = "a Wagtail project" if project.lists("wagtail") else "a Django project"
    return Detected(kind, {"release": migrate, "web": web}, plan)


def without_collecting(line: str) -> str:
    """A line less its collectstatic, which the build has run and a read-only release refuses."""
    rest, count = _COLLECTING.subn("", line)
    return (re.sub(r"&& *$", "", rest).strip() or "true") if count else line


def _entry_point(project: Project, folder: str, name: str) -> str | None:
    below = (path for path in project.files if path.startswith(f"{folder}/".lstrip("/")))
    return next((path for path in below if posixpath.basename(path) == name), None)


def _dotted(path: str, folder: str) -> str:
    return posixpath.relpath(path, folder or ".").removesuffix(".py").replace("/", ".")


def _for_production(project: Project, folder: str, settings: str) -> str:
    """The project's production settings, where the default ones are for development."""
    package, _, name = settings.rpartition(".")
    if name in ("dev", "development", "local"):
        for other in ("production", "prod"):
            if project.has(posixpath.join(folder, *package.split("."), f"{other}.py")):
                return f"{package}.{other}"
    return settings
