"""Collects a project's static files in its build, and reports the paths that its settings write.

Its arguments are the project's manage.py, and the file for the report.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from collections.abc import Iterator
from typing import Any

import django
from django.apps import apps
from django.conf import settings
from django.core import management
from django.http.request import validate_host

_PROJECT = os.getcwd()
_MANAGE_PY, _REPORT = map(os.path.abspath, sys.argv[1:])


def _survey(*_: object) -> None:
    if not settings.STATIC_ROOT:
        settings.STATIC_ROOT = os.path.abspath("staticfiles")
    django.setup()
    if settings.DEBUG:
        print(
            "warning: DEBUG is on, so visitors can see the project's settings and code; turn it "
            "off, or remove the web: line, and the box does"
        )
    _warn_of_refused_host(os.environ["CARLOS_HOST"])
    static = {}
    if apps.is_installed("django.contrib.staticfiles"):
        management.call_command("collectstatic", interactive=False)
        if getattr(settings, "COMPRESS_OFFLINE", False) and apps.is_installed("compressor"):
            management.call_command("compress")
        if settings.STATIC_URL.startswith("/") and settings.STATIC_URL[1:2] != "/":
            static[settings.STATIC_URL.rstrip("/") or "/"] = _relative(settings.STATIC_ROOT)
    databases = {
        name: _relative(one["NAME"])
        for name, one in settings.DATABASES.items()
        if "sqlite" in one["ENGINE"] and "memory" not in str(one["NAME"])
    }
    handlers = (settings.LOGGING or {}).get("handlers", {}).values()
    logs = [_relative(one["filename"]) for one in handlers if "filename" in one]
    caches = [one["LOCATION"] for one in settings.CACHES.values() if "filebased" in one["BACKEND"]]
    report = {
        "keep": [*databases.values(), *logs, *(f"{_relative(one)}/" for one in _folders() if one)],
        "cache": [f"{_relative(one)}/" for one in caches],
        "database": databases.get("default"),
        "static": static,
        "collected": [_relative(settings.STATIC_ROOT)],
    }
    with open(_REPORT, "w") as file:
        json.dump(report, file)
    os._exit(0)  # a thread that the project has started must not hold up the build


def _warn_of_refused_host(host: str) -> None:
    allowed = settings.ALLOWED_HOSTS or ([".localhost"] if settings.DEBUG else [])
    if not validate_host(host, allowed):
        print(
            f"warning: ALLOWED_HOSTS lacks {host}, so Django answers 400 there; add it, or "
            "remove the web: line, and the box sets it"
        )


def _folders() -> Iterator[Any]:
    """The folders in which the project stores uploads, sessions and mail."""
    yield settings.MEDIA_ROOT
    for name in ("SESSION_FILE_PATH", "EMAIL_FILE_PATH"):
        yield getattr(settings, name, None)
    for name, storage in getattr(settings, "STORAGES", {}).items():
        if name != "staticfiles" and "FileSystem" in storage["BACKEND"]:
            yield storage.get("OPTIONS", {}).get("location")
    for model in apps.get_models():
        for field in model._meta.fields:
            yield getattr(getattr(field, "storage", None), "base_location", None)


def _relative(path: Any) -> str:
    return os.path.relpath(os.path.realpath(path), _PROJECT)


# The project's manage.py may choose the settings or load a .env, so it is run up to its last step.
management.execute_from_command_line = _survey
os.chdir(os.path.dirname(_MANAGE_PY))
sys.path[0], sys.argv[:] = os.getcwd(), [_MANAGE_PY, "collectstatic"]
runpy.run_path(_MANAGE_PY, run_name="__main__")
