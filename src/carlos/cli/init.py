"""carlos init"""

import json
from pathlib import Path
from typing import Annotated

import typer

from carlos.cli.output import say
from carlos.model import names
from carlos.model.errors import BadInput, Conflict


def init(path: Annotated[Path, typer.Argument(help="The project's directory.")] = Path()) -> None:
    """Write how `deploy` would run a project as its carlos.toml, for you to change."""
    from carlos.model.project_file import NAME, parse_project_file
    from carlos.runtime.detection.planning import plan_for

    if not path.is_dir():
        raise BadInput(f"{str(path)!r} is not a directory")
    if (path / NAME).exists():
        raise Conflict(f"{str(path / NAME)!r} exists already", "edit it, or delete it first")
    planned = plan_for(path.resolve(), is_new_app=True)
    plan, app = planned.plan, names.app_name_like(path.resolve().name)
    lines = [f"app = {_quoted(app)}"] if app else []
    if "web" in planned.processes:
        lines += [
            "# Paths that belong to the instance, besides those that each deploy finds by itself.",
            "keep = []",
            f"cache = {json.dumps(plan.cache)}",
        ]
    elif plan.single_page:
        lines.append("single_page = true")
    processes = {} if planned.kind is None else planned.processes
    for name, table in (("processes", processes), ("static", plan.static), ("env", plan.env)):
        rows = [
            f"{_key(key)} = {_quoted(value)}" for key, value in table.items() if key != "NODE_ENV"
        ]
        lines += ["", f"[{name}]", *rows] if rows else []
    text = "\n".join(lines) + "\n"
    parse_project_file(text)
    (path / NAME).write_text(text, "utf-8")
    say(f"wrote {path / NAME} for {planned.kind or 'a project with a Procfile'}")


def _key(name: str) -> str:
    return name if name.isidentifier() else _quoted(name)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
