"""Joins what was detected with what the project itself says, in its Procfile and carlos.toml."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from carlos.base.project import read_procfile, read_project_file
from carlos.model import procfile
from carlos.model.errors import BadInput
from carlos.model.project_file import ProjectFile
from carlos.model.records import Plan
from carlos.runtime.detection import (
    built_site,
    datasette,
    django,
    fastapi,
    flask,
    html,
    node,
    streamlit,
)
from carlos.runtime.detection.project import Detected, Project

_PYTHON_KINDS = (django.detect, flask.detect, fastapi.detect, streamlit.detect, datasette.detect)
_KINDS = (*_PYTHON_KINDS, built_site.detect, node.detect, html.detect)
_INSTALLS_NODE = re.compile(r"\b(npm (ci|i|install)|(pnpm|bun|yarn) (i|install))\b|\byarn *($|&)")
_INSTALLS_PYTHON = re.compile(r"\bpip3? +install\b|\bspacy +download\b")
_PYTHON_SCHEDULER = re.compile(
    r"""(?im)(?:^|["'])((?:flask[-_]|django[-_])?apscheduler|schedule|rocketry|aiocron|timeloop)"""
    r"""(?=["']|\s*(?:[=<>~\[;]|$))"""
)
_NODE_SCHEDULERS = (
    "node-cron",
    "node-schedule",
    "cron",
    "croner",
    "agenda",
    "bree",
    "@nestjs/schedule",
)
_ADD_A_LINE = "add a Procfile with a line like web: {}"


@dataclass(frozen=True)
class Planned:
    kind: str | None  # None: the project says itself how it starts
    processes: dict[str, str]
    plan: Plan
    file: ProjectFile
    is_python: bool
    finds_paths: bool  # whether the build is to look for the paths that the app writes
    warnings: list[str]


def plan_for(root: Path, *, is_new_app: bool) -> Planned:
    """Work out how a project runs, or raise BadInput with what to add. This blocks."""
    project, file = Project(root), read_project_file(root)
    own = _own_lines(root, file)
    if "web" in own:
        # A project that knows where its data belongs is taken at its word.
        gets_help = is_new_app and not project.mentions("CARLOS_(DB|DATA_DIR)")
        kind, detected = None, _help_with_own_line(project, file, own["web"], gets_help)
    else:
        gets_help, detected = True, _detect(project, file, own)
        kind = detected.kind
    processes, plan = detected.processes | own, detected.plan
    if plan.manage_py:
        for name in processes.keys() & {"release", "web"}:
            processes[name] = django.without_collecting(processes[name])
    if project.has("package.json"):
        processes, plan = _with_node(project, processes, plan, gets_help)
    plan = plan.but(
        packages=plan.packages + _servers(project, processes.get("web", ""), gets_help),
        installs_in_build=_installs_python(project, processes.get("build", "")),
        workers=procfile.workers_of(processes, file.workers) if "web" in processes else [],
        scheduler=_scheduler(project),
        static=plan.static | file.static,
        single_page=plan.single_page if file.single_page is None else file.single_page,
    )
    is_python = bool(project.dependency_files or plan.packages)
    finds_paths = gets_help and "web" in processes
    return Planned(kind, processes, plan, file, is_python, finds_paths, detected.warnings)


def _own_lines(root: Path, file: ProjectFile) -> dict[str, str]:
    lines = read_procfile(root)
    for name in lines.keys() & file.processes.keys():
        if lines[name] != file.processes[name]:
            raise BadInput(f"the Procfile and carlos.toml each have a {name} line", "keep one")
    return lines | file.processes


def _detect(project: Project, file: ProjectFile, own: dict[str, str]) -> Detected:
    for detect in _KINDS:
        if detected := detect(project):
            return detected
    if "/" in file.static:
        return Detected("a static site")
    if own:
        raise BadInput("there is no web: line, and no app was recognised", procfile.EXAMPLE)
    found, advice = _what_is_there(project)
    if project.has("index.html"):
        advice += '; or, to publish every file, put "/" = "." under [static] in carlos.toml'
    raise BadInput(
        f"cannot tell how to start this project: it has no Procfile, and {found}", advice
    )


def _what_is_there(project: Project) -> tuple[str, str]:
    """What was found in a project of no known kind, and what to add."""
    tops = [path for path in project.files if "/" not in path]
    if project.has("package.json"):
        return "its package.json has no start script", 'add one, such as "start": "node server.js"'
    if project.dependency_files or any(path.endswith(".py") for path in tops):
        found = "its Python is no Django, Flask, FastAPI or Streamlit app"
        return found, _ADD_A_LINE.format("python server.py --port $PORT")
    for name in ("Dockerfile", "compose.yaml", "docker-compose.yml"):
        if name in tops:
            advice = _ADD_A_LINE.format(
                "COMMAND, with its CMD, and a build: line for its RUN steps"
            )
            return f"its {name} is not used, as carlos runs no containers", advice
    for path in project.files:
        if re.fullmatch(r"[^/]+/(package\.json|Procfile|index\.html)", path):
            return f"{path!r} is in a folder", f"deploy that folder, {path.split('/')[0]!r}"
    for name in tops:
        if os.access(project.root / name, os.X_OK):
            return f"{name!r} is a program", _ADD_A_LINE.format(f"./{name} --port $PORT")
    found = f"nothing is recognised among {', '.join(map(repr, tops[:5]))}" if tops else "no files"
    return found, _ADD_A_LINE.format("COMMAND, which listens on $PORT")


def _help_with_own_line(project: Project, file: ProjectFile, web: str, gets_help: bool) -> Detected:
    """What detection adds to a project's own web: line. It never adds settings."""
    gets_help |= file.env.get(django.VARIABLE) == django.SETTINGS
    kinds = (*_PYTHON_KINDS, node.detect)
    detected = next(filter(None, (detect(project) for detect in kinds)), Detected(""))
    if not gets_help:
        return Detected("", plan=Plan(database_url=detected.plan.database_url))
    # The developer's database is left out, so a Django project would have no tables.
    migrates = detected.plan.manage_py and "migrate" not in web
    processes = {"release": detected.processes["release"]} if migrates else {}
    return Detected("", processes, detected.plan.but(env={}), detected.warnings)


def _with_node(
    project: Project, processes: dict[str, str], plan: Plan, gets_help: bool
) -> tuple[dict[str, str], Plan]:
    is_python = bool(project.dependency_files or plan.packages)
    if gets_help and "build" not in processes and (line := node.build_line(project)):
        processes = {"build": line} | processes
    runs_node = any(re.search(r"\b(node|npm|npx|yarn|pnpm)\b", one) for one in processes.values())
    if is_python and not runs_node:
        return processes, plan
    installs_itself = _INSTALLS_NODE.search(processes.get("build", "")) or (
        not gets_help and ("build" in processes or project.has("node_modules"))
    )
    is_plain_html = not (processes or project.package_json["dependencies"])
    install = None if installs_itself or is_plain_html else node.install_line(project)
    return processes, plan.but(node_install=install, env=plan.env | {"NODE_ENV": "production"})


def _servers(project: Project, web: str, gets_help: bool) -> list[str]:
    """The server that a web: line names. A version that the project lists still counts."""
    named = sorted(set(re.findall(r"(?<![\w/.-])(gunicorn|uvicorn)(?![\w/-])", web)))
    if gets_help:
        return named
    return [name for name in named if project.dependency_files and not project.lists(name)]


def _scheduler(project: Project) -> str | None:
    listed = (_PYTHON_SCHEDULER.search(project.text(path)) for path in project.dependency_files)
    in_python = (match[1] for match in listed if match)
    return next(in_python, None) or next(filter(project.uses, _NODE_SCHEDULERS), None)


def _installs_python(project: Project, build: str) -> bool:
    scripts = (path for path in project.files if path.endswith(".sh") and path in build)
    return any(map(_INSTALLS_PYTHON.search, (build, *map(project.text, scripts))))
