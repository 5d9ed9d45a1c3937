"""Translates Poetry's notation for dependencies into the standard one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

_CONSTRAINT = re.compile(r"([<>=!~^]*)\s*([^\s,<>=!~^]+)")


def dependencies(settings: dict[str, Any], code: Path, is_locked: bool) -> Iterator[str]:
    """The requirements in [tool.poetry] that `poetry install --only main` would install."""
    for name, choice in _choices(settings):
        if name.lower() == "python" or choice.get("optional"):
            continue
        markers = [choice["markers"]] if "markers" in choice else []
        markers += [f"sys_platform == '{choice['platform']}'"] if "platform" in choice else []
        markers += filter(None, [_python_marker(choice.get("python", "*"))])
        marker = " and ".join(f"({each})" for each in markers)
        # The standard notation has no "or", so the lock chooses, or else the last alternative.
        *others, last = specifiers(choice.get("version", "*"))
        wanted = location(choice, code) or ("" if others and is_locked else last)
        yield f"{name}[{','.join(choice.get('extras', []))}] {wanted}{marker and f' ; {marker}'}"


def explicit_indexes(settings: dict[str, Any]) -> dict[str, Any]:
    """The [tool.uv] settings that fetch each package from the source that it names."""
    urls = {each["name"]: each["url"] for each in settings.get("source", []) if "url" in each}
    chosen = ((name, choice.get("source")) for name, choice in _choices(settings))
    return {
        "index": [{"name": name, "url": url, "explicit": True} for name, url in urls.items()],
        "sources": {name: {"index": source} for name, source in chosen if source in urls},
    }


def location(package: dict[str, Any], code: Path) -> str | None:
    """`@ URL` for a package that comes from git, a URL or a path.

    Pipenv and PDM use the same keys.
    """
    part = f"#subdirectory={package['subdirectory']}" if package.get("subdirectory") else ""
    if url := package.get("git"):
        url = re.sub(r"^(\w+@[^/:]+):", r"ssh://\1/", url.removeprefix("git+"))
        revision = next(filter(None, map(package.get, ("ref", "rev", "tag", "branch"))), "")
        return f"@ git+{url}{revision and f'@{revision}'}{part}"
    if url := package.get("path") or package.get("file") or package.get("url"):
        return f"@ {url if '://' in url else (code / url).resolve().as_uri()}{part}"
    return None


def specifiers(constraint: str) -> list[str]:
    """A specifier for each alternative: `^1.2 || 3.*` gives `>=1.2,<2` and `==3.*`."""
    return [
        ",".join(_specifier(*pair) for pair in _CONSTRAINT.findall(alternative) if pair[1] != "*")
        for alternative in re.split(r"\|\|?", constraint)
    ]


def _specifier(operator: str, version: str) -> str:
    if operator[:1] in ("<", ">", "^", "~"):
        version = version.removesuffix(".*")
    if operator not in ("^", "~"):
        return f"{operator if operator.strip('=') else '=='}{version}"
    parts = Version(version).release
    first_not_zero = next((at for at, part in enumerate(parts) if part), len(parts) - 1)
    at = first_not_zero if operator == "^" else min(1, len(parts) - 1)
    return f">={version},<{'.'.join(map(str, (*parts[:at], parts[at] + 1)))}"


def _python_marker(constraint: str) -> str:
    def comparison(operator: str, version: str) -> str:
        variable = "python_full_version" if version.count(".") > 1 else "python_version"
        return f"{variable} {operator} '{version}'"

    alternatives = (_CONSTRAINT.findall(each) for each in specifiers(constraint))
    return " or ".join(" and ".join(comparison(*pair) for pair in each) for each in alternatives)


def _choices(settings: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    main = settings.get("group", {}).get("main", {}).get("dependencies", {})
    for name, wanted in (settings.get("dependencies", {}) | main).items():
        for choice in wanted if isinstance(wanted, list) else [wanted]:
            yield name, {"version": choice} if isinstance(choice, str) else choice
