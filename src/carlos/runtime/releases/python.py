"""What a Python project asks to have installed."""

import hashlib
import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from carlos.base.texts import as_toml, read_text
from carlos.model.errors import BadInput
from carlos.model.records import Plan
from carlos.runtime.releases import locks, poetry
from carlos.runtime.releases.interpreters import OWN, Interpreter

_INCLUDE = re.compile(r"^[ \t]*(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(\S+)", re.MULTILINE)
_LOCAL = re.compile(
    r"^[ \t]*(?:-e|--editable|-f|--find-links|\.|[\w-]+/)|^[^#\n]*(?:file:|@\s*\.|\.whl\b)",
    re.MULTILINE,
)
_INDEX = re.compile(r"^[ \t]*(?:-i|--index-url)", re.MULTILINE)
_LOCAL_KEY = re.compile(r'"(dynamic|path|workspace|directory|file)"|file:|@ *\.')
_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock")
_LISTS = (
    "requirements.txt",
    *(f"requirements/{name}.txt" for name in ("production", "prod", "base")),
)
_ON_THEIR_OWN = [_LISTS[0], *_LOCKS[-2:], "Pipfile", *_LISTS[1:]]  # these need no pyproject.toml
_NO_PLAN = Plan()
_MAX_LOCK_BYTES = 2**24

CONSTRAINTS = "constraints.txt"
SUPPLIED = "supplied.txt"
# The files to give uv, by name: a text made for it, or None for the release's own file.
Inputs = dict[str, str | None]


@dataclass(frozen=True)
class Requirements:
    file: str
    key: str  # releases with the same key share an environment
    names_index: bool  # in place of the default one
    inputs: Inputs


def requirements_of(
    code: Path,
    release_id: str,
    plan: Plan = _NO_PLAN,
    python: Interpreter = OWN,
    *,
    is_old: bool = False,
) -> Requirements | None:
    """A release's Python requirements, if it has any.

    A release that installs anything from its own directory, or in its build: line, shares its
    environment with no other. One that `is_old` was shipped when the box read no other lock than
    uv's, and is built as it was then.
    """
    inputs: Inputs = {}
    names_index = False
    declared = None if (code / _LISTS[0]).is_file() else _declared(code / "pyproject.toml")
    usable = _ON_THEIR_OWN if declared is None else [*_LOCKS, "pyproject.toml"]
    if is_old:
        usable = [name for name in usable if name in (_LISTS[0], _LOCKS[0], "pyproject.toml")]
    file = next((name for name in usable if (code / name).is_file()), None)
    if file is None:
        if not (plan.packages or plan.python or plan.installs_in_build):
            return None
        texts, is_local = [], False
    elif file in _LISTS:
        texts = _with_includes(code, code / file, set())
        is_local, names_index = any(map(_LOCAL.search, texts)), any(map(_INDEX.search, texts))
    else:
        lock = "" if file == "pyproject.toml" else read_text(code / file, _MAX_LOCK_BYTES)
        try:
            inputs = _translate(code, file, lock, declared or {}, python)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            culprit = f"{file} or pyproject.toml" if file in _LOCKS[1:3] else file
            raise BadInput(f"{culprit} cannot be read: {problem}") from None
        texts = [json.dumps({"declared": declared}, sort_keys=True, default=str)]
        texts += filter(None, [lock, *inputs.values()])
        is_local = bool(_LOCAL_KEY.search(texts[0]))
        is_local |= file == "pylock.toml" and bool(re.search(r"\bpath *=", lock))
    supplied = plan.packages + ["pip"] * plan.installs_in_build
    inputs = (inputs or ({file: None} if file else {})) | {SUPPLIED: "\n".join(supplied)}
    is_shared = not (is_local or plan.installs_in_build)
    basis = [
        str(python.path.resolve()),
        str(python.version),
        texts,
        supplied,
        is_shared or release_id,
    ]
    key = hashlib.sha256(json.dumps(basis).encode()).hexdigest()[:16]
    return Requirements(file or ", ".join(supplied) or "Python", key, names_index, inputs)


def _translate(
    code: Path, file: str, lock: str, declared: dict[str, Any], python: Interpreter
) -> Inputs:
    """Poetry's, PDM's and Pipenv's files in a form that uv reads. Empty for other tools."""
    if file == "Pipfile.lock":
        return {"locked.txt": "\n".join(locks.from_pipfile_lock(json.loads(lock), code))}
    if file == "Pipfile":
        return {"listed.txt": "\n".join(locks.from_pipfile(tomllib.loads(lock), code))}
    pdm = declared.get("pdm", {})
    tool = pdm if file == "pdm.lock" or "source" in pdm else declared.get("poetry", {})
    if file in ("uv.lock", "pylock.toml") or not (lock or tool):
        return {}
    lines = declared.get("dependencies") or poetry.dependencies(tool, code, bool(lock))
    wanted = list(map(Requirement, lines))
    pins = locks.pins(tomllib.loads(lock), code, wanted, python.version)
    for requirement in wanted:
        if canonicalize_name(requirement.name) in pins:
            requirement.url = None  # the lock has it, with its commit
    project = {"name": "carlos-release", "version": "0", "dependencies": list(map(str, wanted))}
    # A workspace ends uv's search of the directories above.
    settings = {"workspace": {}, **poetry.explicit_indexes(tool)}
    is_dynamic = "dependencies" in declared.get("dynamic", []) and "poetry" not in declared
    own = as_toml({"project": project, "tool": {"uv": settings}})
    return {
        "pyproject.toml": None if is_dynamic else own,  # then only its build backend can tell
        "indexes.txt": "\n".join(locks.index_lines(tool.get("source", []))),
        CONSTRAINTS: "\n".join(map(" ".join, pins.items())),
    }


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
        declared |= {name: tool[name] for name in ("uv", "poetry", "pdm") if name in tool}
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise BadInput(f"pyproject.toml cannot be read: {error}") from None
    return declared if project or declared else None
