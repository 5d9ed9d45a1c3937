"""Which app a project's folder stands for, so that commands need no --app there."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from carlos.base.project import read_project_file
from carlos.model import procfile, project_file
from carlos.model.names import app_name_like

_OURS = (project_file.NAME, procfile.NAME)
# These suggest a project, but may also lie in a folder inside one.
_SIGNS = (
    *("requirements.txt", "pyproject.toml", "Pipfile", "package.json", "index.html"),
    *("manage.py", "app.py", "main.py", "streamlit_app.py"),
)


class Project(NamedTuple):
    folder: Path
    app: str  # the one that `deploy` chooses for it; it may be empty
    is_named: bool  # by its carlos.toml
    is_certain: bool  # it has a file that was written for a host


def project_at(folder: Path) -> Project:
    """Raises BadInput if the folder's carlos.toml has a mistake."""
    named = read_project_file(folder).app if _has(folder, (project_file.NAME,)) else None
    return Project(folder, named or app_name_like(folder.name), bool(named), _has(folder, _OURS))


def projects_here() -> list[Project]:
    """The projects that the current folder may belong to, with the nearest first."""
    found = [project for project in map(project_at, _folders_here()) if project.app]
    return found[-1:] if found and found[-1].is_named else found


def _folders_here() -> Iterator[Path]:
    try:
        here = Path.cwd()
    except FileNotFoundError:
        return
    for folder in (here, *here.parents):
        if _has(folder, (*_OURS, *_SIGNS)):
            yield folder
        if _has(folder, (*_OURS, ".git")):
            return


def _has(folder: Path, names: tuple[str, ...]) -> bool:
    return any(os.path.lexists(folder / name) for name in names)
