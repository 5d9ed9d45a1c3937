"""What a directory needs in order to be a release. Both the command and the box check it."""

import os
from pathlib import Path

from carlos.base.texts import read_text
from carlos.model import procfile
from carlos.model.errors import BadInput


def read_procfile(root: Path) -> dict[str, str]:
    if (path := root / procfile.NAME).is_file():
        return procfile.parse_procfile(read_text(path, procfile.MAX_BYTES))
    for other in root.glob("[Pp][Rr][Oo][Cc][Ff][Ii][Ll][Ee]*"):
        raise BadInput(f"there is no {procfile.NAME}, only {other.name!r}", "rename it")
    raise BadInput(f"there is no {procfile.NAME} at the top of the directory", procfile.EXAMPLE)


def require_inside(root: Path, link: Path) -> None:
    target = link.readlink()
    if target.is_absolute() or not Path(os.path.realpath(link)).is_relative_to(root.resolve()):
        raise BadInput(
            f"the link {str(link.relative_to(root))!r} to {str(target)!r} "
            "reaches outside its directory",
            "copy the file in, or list the link in .carlosignore",
        )
