"""Flask, known by a module that makes an app, or that has a factory for one."""

import shlex
from itertools import islice

from carlos.model.records import Plan
from carlos.runtime.detection.project import GUNICORN, Detected, Project

_APP = r"^(\w+)\s*(?::[^=\n]+)?=\s*(?:flask\.)?(?:Flask|create_app|make_app)\("
_FACTORY = r"^def (create_app|make_app)\("
_WRITTEN_KEY = r"""(?:\.secret_key|\bSECRET_KEY['"]?\]?) *+[=:] *+b?['"]"""


def detect(project: Project) -> Detected | None:
    if not any(project.search_modules(r"^[ \t]*(from|import) flask\b")):
        return None
    for pattern, call in ((_APP, ""), (_FACTORY, "()")):
        for path, match in project.search_modules(pattern):
            folder, module = project.import_name(path)
            return _planned(project, folder, shlex.quote(f"{module}:{match[1]}{call}"))
    return None


def _planned(project: Project, folder: str, application: str) -> Detected:
    web, search_path = GUNICORN.format(application), ""
    if folder:
        web += f" --pythonpath {shlex.quote(folder)}"
        search_path = f"PYTHONPATH=$PYTHONPATH:{shlex.quote(folder)} "
    processes = {"web": web}
    if project.lists("flask[-_]migrate") and project.has("migrations/env.py"):
        processes["release"] = f"{search_path}flask --app {application} db upgrade"
    plan = Plan(
        packages=project.unless_listed("flask"),
        env={"SECRET_KEY": "$CARLOS_INSTANCE_KEY", "FLASK_DEBUG": "0"},
    )
    warnings = [
        f"{path} sets SECRET_KEY, and whoever knows or guesses it can forge a login; use "
        'os.environ["SECRET_KEY"], which is the instance\'s own'
        for path, _ in islice(project.search_modules(_WRITTEN_KEY), 1)
    ]
    return Detected("a Flask app", processes, plan, warnings)
