"""Reads the files in which a project speaks to carlos. The command and the box both do."""

import os
import re
from pathlib import Path

from carlos.base.texts import read_text
from carlos.model import procfile, project_file
from carlos.model.errors import BadInput
from carlos.model.project_file import ProjectFile


def read_procfile(root: Path) -> dict[str, str]:
    """The lines of a project's Procfile, if it has one."""
    if (path := root / procfile.NAME).is_file():
        return procfile.parse_procfile(read_text(path, procfile.MAX_BYTES))
    _refuse_a_near_name(root, procfile.NAME)
    return {}


def read_project_file(root: Path) -> ProjectFile:
    """A project's carlos.toml, which is empty if it has none."""
    if (path := root / project_file.NAME).is_file():
        return project_file.parse_project_file(read_text(path, project_file.MAX_BYTES))
    _refuse_a_near_name(root, project_file.NAME)
    return ProjectFile()


def _refuse_a_near_name(root: Path, name: str) -> None:
    """Refuse a file that an editor has saved in another case, or with a suffix added."""
    for other in root.iterdir():
        if other.name != name and re.fullmatch(rf"(?i)[. ]*{name}(\.txt|\.toml)?[. ]*", other.name):
            raise BadInput(f"there is no {name}, only {other.name!r}", "rename it")


def require_inside(root: Path, link: Path) -> None:
    target = link.readlink()
    if target.is_absolute() or not Path(os.path.realpath(link)).is_relative_to(root.resolve()):
        raise BadInput(
            f"the link {str(link.relative_to(root))!r} to {str(target)!r} "
            "reaches outside its directory",
            "copy the file in, or list the link in .carlosignore",
        )
