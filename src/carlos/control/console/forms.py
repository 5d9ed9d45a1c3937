"""The console's forms. Each acts on the app of the instance whose page it is on."""

from collections.abc import Mapping

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response

from carlos.control.api.inputs import Box
from carlos.control.console import sessions
from carlos.control.console.rendering import page
from carlos.control.console.sessions import Form, Who
from carlos.control.context import Caller, Context, find_instance
from carlos.control.operations import forecasts, rollouts, schedules
from carlos.model import names
from carlos.model.errors import BadInput

router = APIRouter()

_FIELDS = ("name", "path", "command", "when", "tz")


@router.get("/hosts/{host}/schedule")
async def preview_schedule(request: Request, box: Box, who: Who, host: str) -> Response:
    declared, _ = await find_instance(box, who, host)
    app = declared.name
    fields = {name: request.query_params.get(name, "").strip() for name in _FIELDS}
    shown = {"host": host, "app": app, "fields": fields}
    try:
        name = names.timer_name(fields["name"])
        schedule = schedules.parse_schedule(_settings(fields), box.clock.utc())
    except BadInput as error:
        return page(request, "schedule", 400, **shown, error=error)
    return page(
        request,
        "schedule",
        **shown,
        error=None,
        replaces=declared.schedules.get(name),
        rhythm=schedule.rhythm(host),
        before=await forecasts.forecast_app(box, who, app, None),
        after=await forecasts.forecast_app(box, who, app, None, {name: schedule}),
    )


@router.post("/hosts/{host}/schedule")
async def set_schedule(request: Request, box: Box, who: Who, host: str, form: Form) -> Response:
    app = await _app_at(box, who, host)
    who.remarks.append(form.get("name", ""))
    await schedules.set_schedule(box, who, app, form.get("name", ""), _settings(form))
    return _back(request, host, "saved")


@router.post("/hosts/{host}/schedules/{name}/run")
async def run_schedule(request: Request, box: Box, who: Who, host: str, name: str) -> Response:
    await schedules.request_run(box, who, await _app_at(box, who, host), name, host)
    return _back(request, host, "requested")


@router.post("/hosts/{host}/schedules/{name}/remove")
async def remove_schedule(request: Request, box: Box, who: Who, host: str, name: str) -> Response:
    await schedules.remove_schedule(box, who, await _app_at(box, who, host), name)
    return _back(request, host, "removed")


@router.post("/hosts/{host}/rollback")
async def roll_back(request: Request, box: Box, who: Who, host: str, form: Form) -> Response:
    await rollouts.roll_back(box, who, await _app_at(box, who, host), form.get("version"))
    return _back(request, host, "rolled-back")


@router.post("/leave")
async def leave(request: Request, who: Who) -> Response:
    sessions.sign_out(request)
    return RedirectResponse("/", 303)


async def _app_at(box: Context, who: Caller, host: str) -> str:
    return (await find_instance(box, who, host))[0].name


def _settings(fields: Mapping[str, str]) -> schedules.ScheduleSettings:
    when = fields.get("when", "").removeprefix("every ")
    kind = "cron" if len(when.split()) > 2 or when.startswith(("@", "*")) else "every"
    if kind == "every" and fields.get("tz"):
        raise BadInput("an interval has no time zone", "leave that empty, or give a cron line")
    given = {name: fields.get(name) or None for name in ("path", "command", "tz")}
    return schedules.ScheduleSettings.model_validate(given | {kind: when})


def _back(request: Request, host: str, done: str) -> Response:
    return RedirectResponse(f"{request.state.base}/hosts/{host}?done={done}", 303)
