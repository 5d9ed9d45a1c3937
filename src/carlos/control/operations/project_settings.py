"""The settings in an upload's carlos.toml: reads them, and checks them against the box and app."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from carlos.base import trees
from carlos.base.tasks import in_thread
from carlos.base.texts import read_text
from carlos.control.context import Context
from carlos.control.operations.configuring import Variables
from carlos.control.operations.schedules import require_every_box_to_run
from carlos.control.reports.posting import checked_url
from carlos.model.errors import Conflict
from carlos.model.names import MAX_RELEASE_BYTES, MAX_RELEASE_ENTRIES
from carlos.model.project_file import (
    MAX_BYTES,
    NAME,
    ProjectFile,
    naming_the_line,
    parse_project_file,
)
from carlos.model.project_settings import applied
from carlos.model.records import App, ProjectSettings, Release, Schedule
from carlos.model.schedules import MAX_SCHEDULES, holds_awake
from carlos.model.times import format_duration
from carlos.runtime.releases.local import Upload


async def read(box: Context, upload: Upload) -> ProjectFile:
    """Read an upload's file. This comes before the build, which needs its variables."""
    file = await in_thread(_read, upload.path) if upload.is_directory else ProjectFile()
    if url := file.settings.get("webhook"):
        with naming_the_line(file.text, "webhook"):
            checked_url(url, box.webhooks.allowed)
    return file


def _read(archive: Path) -> ProjectFile:
    # A character may take four bytes, and a file that is too large must still look it.
    content = trees.peek(archive, NAME, 4 * MAX_BYTES + 4, MAX_RELEASE_BYTES, MAX_RELEASE_ENTRIES)
    if content is None:
        return ProjectFile()
    with TemporaryDirectory(dir=archive.parent) as directory:
        (path := Path(directory, NAME)).write_bytes(content)
        return parse_project_file(read_text(path, MAX_BYTES))


def sealed(box: Context, app: App, file: ProjectFile) -> ProjectSettings:
    """A file's settings as a release stores them."""
    values = dict(file.settings)
    if (url := values.pop("webhook", None)) is not None:
        values["sealed_webhook"] = box.vault.reseal(url, app.sealed_webhook) if url else None
    schedules = {name: Schedule(**fields) for name, fields in file.schedules.items()}
    settings = ProjectSettings(values=values, env=file.env, schedules=schedules)
    require_room(box, app, settings)
    return settings


def require_room(box: Context, app: App, settings: ProjectSettings) -> None:
    """Refuse settings that would take an app past a limit, with those that it has besides."""
    after = applied(app, settings)
    require_every_box_to_run(box, settings.schedules)
    require_every_box_to_limit(box, settings.values)
    if settings.env:
        Variables.sealed(box, after, {}, {})
    if len(after.schedules) > MAX_SCHEDULES:
        raise Conflict(
            f"with those of {NAME}, {app.name} would have over {MAX_SCHEDULES} schedules",
            "see `carlos schedule ls`, and remove some",
        )


def require_every_box_to_limit(box: Context, values: Mapping[str, object]) -> None:
    if (values.get("disk") or values.get("cpu")) and box.instances.effects.has_older_box:
        raise Conflict("an older box in this fleet cannot limit disk or cpu", "upgrade it first")


def warnings(box: Context, app: App, release: Release) -> list[str]:
    settings, window, now = release.settings, box.sweeper.window, box.clock.utc()
    found = [
        f"{name} in {NAME} is not used, as a secret has that name"
        for name in settings.env
        if name in app.secrets
    ]
    found += [
        f"there is a no-break space in {name}, and it is kept"
        for name, value in settings.env.items()
        if "\xa0" in value
    ]
    if release.is_static:
        return found + ["a static site gets no ticks"] * bool(app.schedules)
    found += [
        f"this box has no cgroup, so {name} is not limited; see `carlos doctor`"
        for name, can in (("memory", box.runtime.limits_memory), ("cpu", box.runtime.limits_cpu))
        if settings.values.get(name) and not can
    ]
    return found + [
        f"{name} fires at least as often as the idle window of {format_duration(window)}, so "
        "each instance stays awake between ticks and accrues instance-hours"
        for name, schedule in settings.schedules.items()
        if holds_awake(schedule.rhythm(""), window, now)
    ]
