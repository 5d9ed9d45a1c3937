"""A project's files, as detection reads them, and what a kind of project returns."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from carlos.base.texts import read_text
from carlos.model.errors import BadInput
from carlos.model.names import MAX_RELEASE_ENTRIES
from carlos.model.records import Plan

GUNICORN = "gunicorn {} --bind 127.0.0.1:$PORT --threads 8"
UVICORN = "uvicorn {} --host 127.0.0.1 --port $PORT"

_MOST_BYTES = 1024 * 1024
_NOT_ITS_OWN = {"node_modules", "__pycache__", "site-packages"}
_DEPENDENCIES = re.compile(r"requirements[^/]*\.txt|requirements/.*|pyproject\.toml|Pipfile")
_NO_ENTRY_POINT = re.compile(r"(.*/)?(tests?|migrations|alembic|docs|examples?)/|(.*/)?test_")
_USUAL_NAMES = ("wsgi", "asgi", "streamlit_app", "app", "main", "application", "server", "run")


@dataclass(frozen=True)
class Detected:
    kind: str  # such as "a Django project"
    processes: dict[str, str] = field(default_factory=dict)
    plan: Plan = field(default_factory=Plan)
    warnings: list[str] = field(default_factory=list)


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def files(self) -> list[str]:
        """The paths of the project's own files, the shallowest first."""
        found = islice(self._walk(), MAX_RELEASE_ENTRIES)
        return sorted(found, key=lambda path: (path.count("/"), path))

    def has(self, path: str) -> bool:
        return os.path.exists(self.root / path)  # noqa: PTH110 - Path raises for a long name

    def text(self, path: str) -> str:
        """The start of a file, for searching. Empty if the project has no such file."""
        place = self.root / path
        # A build may have left a link to a file that only the box can read.
        if not (
            self.has(path)
            and place.is_file()
            and place.resolve().is_relative_to(self.root.resolve())
        ):
            return ""
        with place.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MOST_BYTES).replace("\0", "")  # so UTF-16 can be searched too

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern, self.text(path)) for path in self.files)

    @cached_property
    def dependency_files(self) -> list[str]:
        return list(filter(_DEPENDENCIES.fullmatch, self.files))

    def lists(self, package: str) -> bool:
        """Whether a file of Python dependencies names this package."""
        line = re.compile(rf"(?im)^[^#\n]*(?<![\w./-]){package}(?![\w.-])")
        return any(line.search(self.text(path)) for path in self.dependency_files)

    def unless_listed(self, *packages: str) -> list[str]:
        """The packages to supply to a project that has no file of dependencies."""
        return [] if self.dependency_files else list(packages)

    def search_modules(self, pattern: str) -> Iterator[tuple[str, re.Match[str]]]:
        """The Python files that could start the app and that match, the likeliest first."""

        def rank(path: str) -> tuple[int, int]:
            stem = Path(path).stem
            return path.count("/"), _USUAL_NAMES.index(stem) if stem in _USUAL_NAMES else 99

        modules = (path for path in self.files if path.endswith(".py") and path.count("/") < 4)
        for path in sorted(modules, key=rank):
            text = "" if _NO_ENTRY_POINT.match(path) else self.text(path)
            if match := re.search(pattern, text, re.MULTILINE):
                yield path, match

    def import_name(self, path: str) -> tuple[str, str]:
        """The folder from which a Python file is imported, and its dotted name from there."""
        *folders, name = path.removesuffix(".py").split("/")
        text, start = self.text(path), len(folders)
        while start and self.has("/".join([*folders[:start], "__init__.py"])):
            start -= 1
        # A package needs no __init__.py, and then only its imports show where it begins.
        for at in reversed(range(start)):
            is_relative = at == len(folders) - 1 and re.search(r"(?m)^from \.", text)
            if is_relative or re.search(rf"(?m)^(from|import) {re.escape(folders[at])}\.", text):
                start = at
        parts = [*folders[start:], name]
        return "/".join(folders[:start]), ".".join(parts).removesuffix(".__init__")

    @cached_property
    def package_json(self) -> dict[str, Any]:
        if not (path := self.root / "package.json").is_file():
            return {}
        try:
            document = json.loads(read_text(path))
            for key in ("scripts", "dependencies", "devDependencies"):
                document[key] = {name: str(one) for name, one in (document.get(key) or {}).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise BadInput(f"package.json cannot be read: {error}") from None
        return dict(document)

    @property
    def scripts(self) -> dict[str, str]:
        return dict(self.package_json.get("scripts", {}))

    @property
    def node_packages(self) -> set[str]:
        groups = (self.package_json.get(key, {}) for key in ("dependencies", "devDependencies"))
        return {name for group in groups for name in group}

    def uses(self, node_package: str) -> bool:
        return node_package in self.node_packages

    def _walk(self) -> Iterator[str]:
        for parent, folders, names in os.walk(self.root):
            folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_ITS_OWN]
            if "pyvenv.cfg" in names:
                folders.clear()
            prefix = parent[len(str(self.root)) + 1 :].replace(os.sep, "/")
            yield from (f"{prefix}/{name}" if prefix else name for name in names)
