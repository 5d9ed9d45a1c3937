"""The project's own settings, made safe for production behind the box's edge."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

_SHORTEST_KEY = 50  # as in Django's own deployment check


def _for_production(own: dict[str, Any]) -> dict[str, Any]:
    url, key = os.environ["CARLOS_URL"], str(own.get("SECRET_KEY") or "")
    hosts = os.environ["CARLOS_HOSTS"].split(",")
    is_weak = key.startswith("django-insecure-") or len(key) < _SHORTEST_KEY
    is_chosen = bool(key) and key in os.environ.values()
    changes = {
        "DEBUG": False,
        "ALLOWED_HOSTS": [*hosts, *filter(None, own.get("ALLOWED_HOSTS") or ())],
        "SECURE_PROXY_SSL_HEADER": ("HTTP_X_FORWARDED_PROTO", "https"),
        "SECRET_KEY": key if is_chosen or not is_weak else os.environ["CARLOS_INSTANCE_KEY"],
        "ROOT_URLCONF": f"{__package__}.urls",
        "PROJECT_URLCONF": own["ROOT_URLCONF"],
        # With none, uploads would go to the project's folder, under any name.
        "MEDIA_ROOT": own.get("MEDIA_ROOT") or os.path.join(os.environ["CARLOS_DATA_DIR"], "media"),
        "STATIC_ROOT": own.get("STATIC_ROOT") or os.path.abspath(_beside_manage_py("staticfiles")),
        "LOGGING": _with_errors_shown(own.get("LOGGING")),
    }
    if url.startswith("https:"):
        changes.update(SESSION_COOKIE_SECURE=True, CSRF_COOKIE_SECURE=True)
    if own.get("WAGTAILADMIN_BASE_URL") == "http://example.com":  # as `wagtail start` wrote it
        changes["WAGTAILADMIN_BASE_URL"] = url
    for database in own.get("DATABASES", {}).values():
        if "sqlite" in database.get("ENGINE", ""):  # from a DATABASE_URL that expected Postgres
            database.get("OPTIONS", {}).pop("sslmode", None)
    return changes


def _beside_manage_py(name: str) -> str:
    """A path in the folder from which the project's settings are imported."""
    path = os.path.dirname(str(_project.__file__))
    for _ in range(str(_project.__package__).count(".") + bool(_project.__package__)):
        path = os.path.dirname(path)
    return os.path.join(path, name)


def _with_errors_shown(logging: dict[str, Any] | None) -> dict[str, Any]:
    """With DEBUG off, Django's default logging would only mail errors, and to nobody."""
    return logging or {
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"output": {"class": "logging.StreamHandler", "level": "ERROR"}},
        "root": {"handlers": ["output"]},
    }


_project = import_module(os.environ["DJANGO_PROJECT_SETTINGS"])
_own = {name: value for name, value in vars(_project).items() if name.isupper()}
globals().update(_own, **_for_production(_own))
