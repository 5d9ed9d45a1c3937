"""What a Python project asks to have installed."""

import hashlib
import json
import re
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carlos.core.errors import BadInput
from carlos.system.texts import read_text

_INCLUDE = re.compile(r"^\s*(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(\S+)", re.MULTILINE)
_LOCAL = re.compile(
    r"^\s*(?:-e|--editable|-f|--find-links|\.|[\w-]+/)|^[^#\n]*(?:file:|@\s*\.|\.whl\b)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Requirements:
    file: str
    key: str  # releases with the same key share an environment


def requirements_of(code: Path, release_id: str) -> Requirements | None:
    """One that installs anything out of its own directory shares with no other."""
    if (code / "requirements.txt").is_file():
        texts = _with_includes(code, code / "requirements.txt", set())
        file, is_local = "requirements.txt", any(map(_LOCAL.search, texts))
    elif declared := _declared(code / "pyproject.toml"):
        lock = code / "uv.lock"
        texts = [json.dumps(declared, sort_keys=True, default=str)]
        texts += [read_text(lock, 2**24)] if lock.is_file() else []
        file = lock.name if lock.is_file() else "pyproject.toml"
        is_local = bool(re.search(r'"(dynamic|path|workspace)"|file:', texts[0]))
    else:
        return None
    basis = json.dumps([sys.version, sys.base_prefix, texts, is_local and release_id])
    return Requirements(file, hashlib.sha256(basis.encode()).hexdigest()[:16])


def _with_includes(code: Path, path: Path, seen: set[Path]) -> list[str]:
    is_ours = path.resolve().is_relative_to(code.resolve())
    if path.resolve() in seen or not (is_ours and path.is_file()):
        return []
    seen.add(path.resolve())
    # `pip freeze >` in PowerShell writes UTF-16, which uv reads. Here only a change matters.
    text = path.read_text("latin-1").replace("\0", "")
    included = (_with_includes(code, path.parent / name, seen) for name in _INCLUDE.findall(text))
    return [text, *(each for texts in included for each in texts)]


def _declared(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        document = tomllib.loads(read_text(path))
        project, tool = document.get("project", {}), document.get("tool", {})
        declared = {name: project[name] for name in ("dependencies", "dynamic") if name in project}
        declared |= {name: tool[name] for name in ("uv", "poetry") if name in tool}
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise BadInput(f"pyproject.toml cannot be read: {error}") from None
    return {"declared": declared} if project or declared else None
