"""Finds the paths that an app writes in its own folder, by Django's settings or a trial start."""

import asyncio
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from carlos.base import files
from carlos.base.http.messages import UpstreamError
from carlos.base.layout import BuildPaths
from carlos.base.process.interface import run_to_success
from carlos.base.process.launcher import in_shell
from carlos.base.process.server import FixedPorts, Place, SocketServer
from carlos.base.tasks import finishing, in_thread
from carlos.model.own_paths import FOR_WRITING, covers, is_code, is_database, outermost
from carlos.model.records import Plan, Release
from carlos.runtime.detection.project import Project
from carlos.runtime.releases import tree
from carlos.runtime.releases.steps import BuildFailed, Steps

_COMPANION = re.compile(r"-(wal|shm|journal)$")
_PLACEHOLDERS = {".gitkeep", ".keep", ".gitignore", "README", "README.md"}
_NAMED_DATABASE = re.compile(
    r"""["'`](?:sqlite[+\w]*:///)?(?:\./)?(\w[\w/.-]{0,200}\.(?:db|sqlite3?))["'`]"""
)
_OWN_FOLDER = re.compile(r"(__file__|__dirname).*\Z")
_SOURCE = re.compile(r"(?!(.*/)?tests?[/_]).*\.(py|[cm]?[jt]s)")
_SETTLE = 0.05

Listing = dict[str, tuple[int, int]]  # the size and time of each file, and (0, 0) for each folder


class Found(BaseModel):
    keep: list[str] = []
    cache: list[str] = []
    database: str | None = None
    static: dict[str, str] = {}
    collected: list[str] = []  # where Django has put its static files, even for another host


async def by_django(release: Release, paths: BuildPaths, steps: Steps) -> Found:
    """Collect a Django project's static files, and read from its settings what it writes."""
    report = paths.stand_in.temporary / "django.json"
    before = await in_thread(_listing, paths.code)
    command = [
        f"{paths.venv}/bin/python",
        "-m",
        "carlos_django.survey",
        str(release.plan.manage_py),
    ]
    await steps.run("collecting Django's static files", [*command, report])
    try:
        found = Found.model_validate_json(await in_thread(_read_report, report))
    except (OSError, ValidationError):
        raise BuildFailed(f"{release.plan.manage_py} did not start Django") from None
    return await in_thread(_judge_django, paths.code, str(release.plan.manage_py), before, found)


def _judge_django(code: Path, manage_py: str, before: Listing, found: Found) -> Found:
    """Add what loading the project has written, and drop any folder that is the project itself."""
    made = [
        one
        for one in _written(before, _listing(code))
        if not (covers(found.collected, one) or any(covers([one], it) for it in found.collected))
    ]
    for path in made:
        if path not in before:
            files.remove_tree(code / path)
    rewritten = [path for path in made if path in before and is_code(path)]
    keep = [one for one in (*found.keep, *made) if not covers([one], manage_py)]
    return Found(
        keep=[path for path in keep if path not in rewritten],
        cache=[*found.cache, *rewritten],
        database=found.database,
        static={url: path for url, path in found.static.items() if not covers([path], manage_py)},
    )


async def by_trial(
    release: Release, paths: BuildPaths, steps: Steps, place: Place, headers: dict[str, str]
) -> Found:
    """Run the release: and web: lines in a copy of the project, and see what they write.

    The copy has no database, so that one which the app can make by itself shows as its own.
    """
    copy, lines = paths.stand_in.root / "project", release.procfile or {}
    await in_thread(_copy_for_trial, paths.code, copy)
    before = await in_thread(_listing, copy)
    access = replace(steps.access, ports=[place.port] if place.port else [])
    steps = replace(steps, directory=copy, access=access).allowing(write=[copy])
    if "release" in lines:
        launch = steps.launch(in_shell(lines["release"]), is_shown=False)
        await run_to_success(steps.launcher.launch(launch), 4 * steps.timeout)
    launch = steps.launch(in_shell(lines["web"]), is_shown=False)
    process = steps.launcher.launch(replace(launch, group=place.group))
    server = SocketServer(
        process, place, "plain", headers, "", lambda: None, FixedPorts(patience=3)
    )
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(_until_answered(server), steps.timeout)
        running = await in_thread(_listing, copy)  # a pid file is gone after the stop
    finally:
        await finishing(server.stop())
    return await in_thread(_judge, paths, before, running | await in_thread(_listing, copy))


async def _until_answered(server: SocketServer) -> None:
    while not server.process.exited.done():
        with suppress(UpstreamError):
            await server.probe("/")
            return
        await asyncio.sleep(_SETTLE)


def _judge(paths: BuildPaths, before: Listing, after: Listing) -> Found:
    project = Project(paths.code)
    written = {_COMPANION.sub("", path) for path in _written(before, after)}
    # A bundled database that the app only reads has come back empty.
    keep = {
        one
        for one in written
        if not (project.has(one) and after.get(one, (1,))[0] == 0 and is_database(one))
    }
    # Code that each start rewrites must still change with each release.
    rewritten = {one for one in keep if one in before and is_code(one)}
    keep -= rewritten
    bundled = dict.fromkeys(set(tree.databases(paths.code)) - keep, (0, 0))
    released = before | bundled
    keep.update(one for one in before if _is_for_writing(one, released))
    made = {Path(path).name for path in after}  # as Flask's lie in its instance folder
    keep.update(
        one for one in _named_databases(project) if not (project.has(one) or Path(one).name in made)
    )
    databases = [path for path in outermost(keep) if is_database(path)]
    others = set(filter(is_database, after)) - {*databases, *bundled}
    is_main = len(databases) == 1 and not (others or paths.stand_in.database.exists())
    database = databases[0] if is_main else None
    return Found(keep=sorted(keep), cache=sorted(rewritten), database=database)


def unasked_seeds(code: Path, plan: Plan) -> dict[str, str]:
    """A file of the release at each path that the box has chosen to keep, if it has one."""
    unasked = [path for path in plan.found if not covers(plan.seeded, path)]
    seeds: dict[str, str] = {}
    for file in sorted(_listing(code)) if unasked else ():
        is_database_file = is_database(_COMPANION.sub("", file))
        if not (file.endswith("/") or Path(file).name in _PLACEHOLDERS or is_database_file):
            seeds = {path: file for path in unasked if covers([path], file)} | seeds
    return seeds


def _is_for_writing(path: str, listing: Listing) -> bool:
    """Whether it is an empty folder with a name like uploads."""
    if not (path.endswith("/") and Path(path).name in FOR_WRITING):
        return False
    return {one[len(path) :] for one in listing if one.startswith(path)} <= {"", *_PLACEHOLDERS}


def _named_databases(project: Project) -> Iterator[str]:
    """The databases that the source names, as an app may open its own only for a request."""
    for source in filter(_SOURCE.fullmatch, project.files):
        if "DATABASE_URL" not in (text := project.text(source)):
            named = [match for match in _NAMED_DATABASE.finditer(text) if ".." not in match[1]]
            beside = {
                match[1]
                for match in named
                if _OWN_FOLDER.search(text, max(match.start() - 200, 0), match.start())
            }
            for name in {match[1] for match in named}:
                yield str(Path(source).parent / name if name in beside else Path(name))


def _written(before: Listing, after: Listing) -> list[str]:
    changed = [path for path, stamp in after.items() if before.get(path) != stamp]
    return outermost([path for path in changed if "__pycache__" not in path])


def _listing(root: Path) -> Listing:
    listing: Listing = {}
    for parent, folders, names in os.walk(root):
        prefix = f"{parent}/"[len(str(root)) + 1 :]
        listing |= {f"{prefix}{name}/": (0, 0) for name in folders}
        if prefix.endswith("node_modules/"):
            folders.clear()
        for name in names:
            with suppress(FileNotFoundError):
                stat = Path(parent, name).lstat()
                listing[prefix + name] = stat.st_size, stat.st_mtime_ns
    return listing


def _copy_for_trial(source: Path, copy: Path) -> None:
    copy.mkdir()
    for entry in source.iterdir():
        if entry.is_symlink():
            (copy / entry.name).symlink_to(entry.readlink())
        elif source.name == "node_modules":
            (copy / entry.name).symlink_to(entry)
        elif entry.is_dir():
            _copy_for_trial(entry, copy / entry.name)
        elif entry.is_file() and not is_database(_COMPANION.sub("", entry.name)):
            shutil.copy2(entry, copy / entry.name)


def _read_report(path: Path) -> bytes:
    """Read a file that the app wrote, without following a link or blocking."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(64 * 1024) or b""
