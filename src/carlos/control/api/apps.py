"""Routes for apps: their settings, releases, variables and schedules."""

from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from carlos.control.api.inputs import PAGE, AnyCaller, Box, Limit, Upload, Who
from carlos.control.api.routes import Routes
from carlos.control.api.streaming import Narrated
from carlos.control.context import Listing
from carlos.control.operations import (
    apps,
    deleting,
    forecasts,
    pins,
    releases,
    rollouts,
    schedules,
    settings,
    variables,
)
from carlos.control.operations.instances import Deleted, InstanceRow
from carlos.control.operations.schedules import RecordedSchedule, ScheduleSettings, TimerRow
from carlos.control.operations.uploads import received, require_release
from carlos.control.operations.variables import Changed, Kind, VariableChange, VariableRow
from carlos.model.errors import BadInput
from carlos.model.forecast import Outlook
from carlos.model.names import MAX_RELEASE_BYTES

routes = Routes()

Only = Annotated[list[str] | None, Query(description="A host. Repeatable.")]


@routes.get("/apps")
async def list_apps(
    box: Box, who: AnyCaller, after: str = "", limit: Limit = PAGE
) -> Listing[apps.AppRow]:
    return await apps.list_apps(box, who, after, limit)


@routes.patch("/apps/{app}")
async def set_app(box: Box, who: Who, app: str, changes: settings.AppSettings) -> apps.AppRow:
    return await settings.set_app(box, who, app, changes)


@routes.delete("/apps/{app}")
async def delete_app(box: Box, who: Who, app: str, purge: bool = False) -> Listing[Deleted]:
    return await deleting.delete_app(box, who, app, purge=purge)


@routes.get("/apps/{app}/releases")
async def list_releases(box: Box, who: Who, app: str) -> Listing[releases.ListedRelease]:
    return await releases.list_releases(box, who, app)


@routes.post("/apps/{app}/releases", response_model=releases.ReleaseRow)
async def ship(
    box: Box, who: Who, app: str, content: Upload, narrator: Narrated, version: str | None = None
) -> Response:
    path = await narrator.held.enter_async_context(
        received(box, content, require_release, MAX_RELEASE_BYTES)
    )
    return await narrator.tell_of(lambda: releases.ship(box, who, app, path, version))


@routes.post("/apps/{app}/releases/{version}/promote")
async def promote(box: Box, who: Who, app: str, version: str) -> rollouts.Promoted:
    return await rollouts.promote(box, who, app, version)


@routes.post("/apps/{app}/deploy", response_model=rollouts.Deployment)
async def deploy(
    box: Box,
    who: Who,
    app: str,
    content: Upload,
    narrator: Narrated,
    version: str | None = None,
    host: str | None = None,
    instance: bool = True,
    only: Only = None,
) -> Response:
    if only and host is not None:
        raise BadInput("--host means nothing with --only")
    path = await narrator.held.enter_async_context(
        received(box, content, require_release, MAX_RELEASE_BYTES)
    )
    if only:
        return await narrator.tell_of(lambda: pins.deploy(box, who, app, path, version, only))
    return await narrator.tell_of(
        lambda: rollouts.deploy(
            box, who, app, path, version=version, host=host, create_instance=instance
        )
    )


@routes.post("/apps/{app}/rollback", response_model=rollouts.Deployment)
async def roll_back(
    box: Box, who: Who, app: str, narrator: Narrated, version: str | None = None, only: Only = None
) -> Response:
    if only:
        return await narrator.tell_of(lambda: pins.roll_back(box, who, app, version, only))
    return await narrator.tell_of(lambda: rollouts.roll_back(box, who, app, version))


@routes.post("/apps/{app}/restart")
async def restart(box: Box, who: Who, app: str, host: str | None = None) -> Listing[InstanceRow]:
    return await rollouts.restart(box, who, app, host)


def _add_routes(kind: Kind) -> None:
    @routes.get(f"/apps/{{app}}/{kind}", name=f"list_{kind}")
    async def listed(box: Box, who: Who, app: str, host: str | None = None) -> Listing[VariableRow]:
        return await variables.list_variables(box, who, app, kind, host)

    @routes.patch(f"/apps/{{app}}/{kind}", name=f"change_{kind}")
    async def changed(
        box: Box, who: Who, app: str, change: VariableChange, host: str | None = None
    ) -> Changed:
        return await variables.change_variables(box, who, app, kind, host, change)


_add_routes("env")
_add_routes("secrets")


@routes.get("/apps/{app}/timers")
async def list_timers(
    box: Box, who: Who, app: str, after: str = "", limit: Limit = PAGE
) -> Listing[TimerRow]:
    return await schedules.list_timers(box, who, app, after, limit)


@routes.patch("/apps/{app}/schedules")
async def set_schedules(
    box: Box, who: Who, app: str, given: schedules.ScheduleSet
) -> Listing[schedules.ImportedSchedule]:
    return await schedules.set_schedules(box, who, app, given)


@routes.put("/apps/{app}/schedules/{name}")
async def set_schedule(
    box: Box, who: Who, app: str, name: str, settings: ScheduleSettings
) -> RecordedSchedule:
    return await schedules.set_schedule(box, who, app, name, settings)


@routes.delete("/apps/{app}/schedules/{name}", status_code=204)
async def remove_schedule(box: Box, who: Who, app: str, name: str) -> None:
    await schedules.remove_schedule(box, who, app, name)


@routes.post("/apps/{app}/schedules/{name}/pause", status_code=204)
async def pause_schedule(box: Box, who: Who, app: str, name: str) -> None:
    await schedules.set_paused(box, who, app, name, paused=True)


@routes.post("/apps/{app}/schedules/{name}/resume", status_code=204)
async def resume_schedule(box: Box, who: Who, app: str, name: str) -> None:
    await schedules.set_paused(box, who, app, name, paused=False)


@routes.post("/apps/{app}/schedules/{name}/run", status_code=202)
async def request_run(
    box: Box, who: Who, app: str, name: str, host: str | None = None
) -> Listing[str]:
    return await schedules.request_run(box, who, app, name, host)


@routes.get("/apps/{app}/forecast")
async def forecast(box: Box, who: Who, app: str, host: str | None = None) -> Outlook:
    return await forecasts.forecast_app(box, who, app, host)
