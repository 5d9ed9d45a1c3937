"""The paths in a project that belong to the instance: which they are, and where they are stored.

A folder's path ends in a slash.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from carlos.model.errors import BadInput
from carlos.model.project_file import ProjectFile
from carlos.model.records import Plan

MAIN_DATABASE = "app.db"
FOR_WRITING = {"uploads", "upload", "media", "data", "storage", "instance", "logs", "log", "db"}
_DATABASE = re.compile(r".+\.(db|sqlite3?)")
_CODE = r".*\.(py|[cm]?[jt]sx?|css|html|map)|(.*/)?package(-lock)?\.json"
# Compiled code stores its data beside itself, so not all that is written in dist is a cache.
_CACHE = re.compile(
    r"(.*/)?(\.cache|node_modules|\.next|\.nuxt|staticfiles|\.webassets-cache)/.*"
    rf"|(dist|build)/({_CODE})?|.*\.(pid|lock|mo|tsbuildinfo)"
)
_REFUSED = re.compile(
    r"(?:Permission denied|Read-only file system): b?['\"](?P<python>[^'\"\n]+)"
    r"|E(?:ACCES|ROFS): [a-z -]+, \w+ '(?P<node>[^'\n]+)"
    r"|(?:attempt to write a readonly|unable to open) database"
)


def is_database(path: str) -> bool:
    return bool(_DATABASE.fullmatch(path))


def is_code(path: str) -> bool:
    return bool(re.fullmatch(_CODE, path))


def is_cache(path: str) -> bool:
    """Whether a path that an app was seen to write need not be saved."""
    return bool(_CACHE.fullmatch(path))


def inside(path: str) -> bool:
    """Whether a path that the app's own code reported lies in the project, and is not all of it."""
    parts = path.removesuffix("/").split("/")
    return path.isprintable() and {"", ".", ".."}.isdisjoint(parts)


def covers(paths: Iterable[str], path: str) -> bool:
    """Whether `path` is one of these, or lies in one."""
    return any(f"{path.rstrip('/')}/".startswith(f"{one.rstrip('/')}/") for one in paths)


def outermost(paths: Collection[str]) -> list[str]:
    """The paths that lie in no other one."""
    named = {path.rstrip("/"): path for path in sorted(paths)}  # with its slash, if it has both
    return sorted(
        path
        for name, path in named.items()
        if named.keys().isdisjoint(accumulate(name.split("/")[:-1], posixpath.join))
    )


def main_database(plan: Plan, found: str | None, keep: Collection[str]) -> str | None:
    """The kept database that may become $CARLOS_DB.

    It must lie in no folder that could be kept later, because the app would then look for it there.
    """
    tops = ("", posixpath.dirname(plan.manage_py or ""))
    is_free = found in keep and MAIN_DATABASE not in keep
    return found if found and is_free and posixpath.dirname(found) in tops else None


def with_own_paths(
    plan: Plan, file: ProjectFile, found: Collection[str], earlier: Sequence[Plan]
) -> Plan:
    """Settle a plan's paths, from those that carlos.toml names and those that were found.

    What an earlier release found stays, or a deploy could hide an instance's data from its app.
    """
    refused = [path[1:] for path in file.keep if path.startswith("!")] + file.cache
    named = [path for path in file.keep if not path.startswith("!")]
    written = {*found, *(path for past in earlier for path in past.found)}
    written = {path for path in written if not covers(refused, path)}
    kept = [path for path in written if not is_cache(path)]
    keep = outermost([*named, *kept])
    cache = outermost([*plan.cache, *file.cache, *filter(is_cache, written)])
    cache = [path for path in cache if not covers(keep, path)]
    for path in keep:
        if covers(cache, path):
            raise BadInput(
                f"{path!r} is kept, but lies in a cache folder, which is not saved",
                "in carlos.toml, keep that whole folder, or name only parts of it in cache",
            )
    database = next(filter(None, (past.database for past in earlier)), plan.database)
    return plan.but(
        keep=keep,
        cache=cache,
        named=file.keep,
        found=outermost(kept),
        seeded=[*named, *file.cache],
        database=database,
    )


def stored_as(plan: Plan, path: str) -> str:
    """Where a kept path lies in the data directory."""
    if path == plan.database:
        return MAIN_DATABASE
    return f"project-{path}" if plan.database and path == MAIN_DATABASE else path.rstrip("/")


def hint_at_refused_write(output: str, folder: str, plan: Plan) -> str | None:
    """What to add to carlos.toml, if the output shows a write that the project's folder refused."""
    for match in _REFUSED.finditer(output):
        if named := match["python"] or match["node"]:
            path = posixpath.relpath(posixpath.join(folder, named), folder)
            if path.startswith("..") or path == "." or covers([*plan.keep, *plan.cache], path):
                continue
            line = keep_line(plan, _to_keep(path))
            return f"to let the app write there, add to carlos.toml: {line}"
        line = keep_line(plan, "ITS PATH")
        return f"if that database is in the project, add to carlos.toml: {line}"
    return None


def keep_line(plan: Plan, path: str) -> str:
    """The keep line of carlos.toml, with one more path. Without the others it would hide them."""
    others = [one for one in plan.named if one.strip("!/") != path.strip("!/")]
    return f"keep = {json.dumps([*others, path], ensure_ascii=False)}"


def _to_keep(path: str) -> str:
    """What to keep for a refused path. An upload's name is new each time, and so is its date."""
    *folders, name = parts = path.split("/")
    if is_database(path) or not folders:
        return path
    for depth, part in enumerate(parts[1:], 1):
        if parts[depth - 1] in FOR_WRITING or part[0].isdigit():
            return "/".join(parts[:depth]) + "/"
    return "/".join(folders) + "/" if "." in name else path
