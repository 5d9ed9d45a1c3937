"""The paths in a project that belong to the instance: which they are, and where they are stored.

A folder's path ends in a slash.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

from carlos.model.project_file import ProjectFile
from carlos.model.records import Plan

MAIN_DATABASE = "app.db"
_DATABASE = re.compile(r".+\.(db|sqlite3?)")
_CACHE = re.compile(
    r"(.*/)?(\.cache|node_modules|\.next|\.nuxt|staticfiles|\.webassets-cache)/.*"
    r"|(dist|build)/.*|.*\.(pid|lock|mo|tsbuildinfo)"
)
_REFUSED = re.compile(
    r"(?:Permission denied|Read-only file system): b?['\"](?P<python>[^'\"\n]+)"
    r"|E(?:ACCES|ROFS): [a-z -]+, \w+ '(?P<node>[^'\n]+)"
    r"|(?:attempt to write a readonly|unable to open) database"
)


def is_database(path: str) -> bool:
    return bool(_DATABASE.fullmatch(path))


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
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: (len(path.rstrip("/")), not path.endswith("/"))):
        kept += [] if covers(kept, path) else [path]
    return sorted(kept)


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
    database = next(filter(None, (past.database for past in earlier)), plan.database)
    return plan.but(
        keep=keep,
        cache=[path for path in cache if not covers(keep, path)],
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
            # Uploads have a new name each time, so their folder is what to keep.
            is_upload = "/" in path and "." in posixpath.basename(path) and not is_database(path)
            path = posixpath.dirname(path) + "/" if is_upload else path
            return f'to let the app write there, add to carlos.toml: keep = ["{path}"]'
        return 'if that database is in the project, add to carlos.toml: keep = ["ITS PATH"]'
    return None
