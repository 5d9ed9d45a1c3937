"""The console's forms. Each says afterwards what it has done."""

from collections.abc import Mapping
from typing import Literal

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response

from carlos.control.api.inputs import Box
from carlos.control.console import sessions
from carlos.control.console.actions import Acting
from carlos.control.console.addresses import lasting
from carlos.control.console.rendering import page
from carlos.control.console.sessions import Form, Who
from carlos.control.context import Caller, Context, find_instance
from carlos.control.operations import console, data, forecasts, rollouts, schedules, variables
from carlos.control.operations.configuring import find_scope
from carlos.model import names
from carlos.model.errors import BadInput, Conflict

router = APIRouter()

_FIELDS = ("name", "path", "command", "when", "tz")


@router.get("/hosts/{host}/schedule")
async def preview_schedule(
    request: Request, box: Box, who: Who, host: str, back: str = ""
) -> Response:
    declared, _ = await find_instance(box, who, host)
    app, fields = declared.name, _fields(request.query_params)
    shown = {"host": host, "app": app, "fields": fields, "back": lasting(back or f"hosts/{host}")}
    try:
        name = names.timer_name(fields["name"])
        schedule = schedules.parse_schedule(_settings(fields), box.clock.utc())
        schedules.require_room(declared, {name: schedule})
        schedules.require_every_box_to_run(box, {name: schedule})
    except (BadInput, Conflict) as error:
        return page(request, "schedule", error.http_status, **shown, error=error)
    return page(
        request,
        "schedule",
        **shown,
        error=None,
        replaces=declared.schedules.get(name),
        is_paused=name in declared.paused,
        rhythm=schedule.rhythm(host),
        before=await forecasts.forecast_app(box, who, app, None),
        after=await forecasts.forecast_app(box, who, app, None, {name: schedule}),
    )


@router.post("/hosts/{host}/schedule")
async def set_schedule(box: Box, who: Who, host: str, form: Form, actor: Acting) -> Response:
    async def work() -> str:
        app, fields = await _app_at(box, who, host), _fields(form)
        who.remarks.append(fields["name"])
        saved = await schedules.set_schedule(box, who, app, fields["name"], _settings(fields))
        return f"saved the schedule {saved.name}: {saved.when}"

    return await actor.act("Saving the schedule", "schedules", work)


@router.post("/hosts/{host}/schedules/{name}/run")
async def run_schedule(box: Box, who: Who, host: str, name: str, actor: Acting) -> Response:
    async def work() -> str:
        await schedules.request_run(box, who, await _app_at(box, who, host), name, host)
        return f"requested a run of {name}"

    return await actor.act(f"Requesting a run of {name}", "schedules", work)


@router.post("/hosts/{host}/schedules/{name}/remove")
async def remove_schedule(box: Box, who: Who, host: str, name: str, actor: Acting) -> Response:
    async def work() -> str:
        await schedules.remove_schedule(box, who, app := await _app_at(box, who, host), name)
        return f"removed the schedule {name} from {app}"

    return await actor.act(f"Removing {name}", "schedules", work)


@router.post("/hosts/{host}/schedules/{name}/{verb}")
async def pause_schedule(
    box: Box, who: Who, host: str, name: str, verb: Literal["pause", "resume"], actor: Acting
) -> Response:
    async def work() -> str:
        app = await _app_at(box, who, host)
        await schedules.set_paused(box, who, app, name, paused=verb == "pause")
        return f"{verb}d the schedule {name} on every instance of {app}"

    return await actor.act(f"Changing {name}", "schedules", work)


@router.post("/hosts/{host}/start")
async def start(box: Box, who: Who, host: str, actor: Acting) -> Response:
    async def work() -> str:
        await console.start(box, who, host)
        return f"{host} has started"

    return await actor.act(f"Starting {host}", "main", work)


@router.post("/hosts/{host}/dismiss")
async def dismiss_notices(box: Box, who: Who, host: str, actor: Acting) -> Response:
    async def work() -> str:
        await console.dismiss_notices(box, who, host)
        return "dismissed its notices"

    return await actor.act("Dismissing the notices", "main", work)


@router.post("/hosts/{host}/restore")
async def restore(box: Box, who: Who, host: str, form: Form, actor: Acting) -> Response:
    async def work() -> str:
        number, at = form.get("snapshot", ""), form.get("at", "")
        is_numbered = number.isdecimal() and len(number) < 10
        asked = data.RestoreSettings(snapshot=int(number)) if is_numbered else None
        who.remarks.append(f"snapshot {number}" if asked else f"at {at}")
        done = await console.restore(box, who, host, asked or data.RestoreSettings(at=at))
        what = f"the data of {done.used.moment}" if done.used else f"snapshot {number}"
        parts = [f"restored {what}", done.used.passed_over if done.used else None, *done.warnings]
        parts += [f"to undo that, restore snapshot {done.undo.id}"] if done.undo else []
        parts += ["the replaced files are set aside on the box"] * done.set_aside
        return "; ".join(filter(None, parts))

    return await actor.act(f"Restoring the data of {host}", "data", work)


@router.post("/apps/{app}/rollback")
async def roll_back(box: Box, who: Who, app: str, form: Form, actor: Acting) -> Response:
    version, host = form.get("version", ""), form.get("host")

    async def work() -> str:
        done = await rollouts.roll_back(box, who, app, version)
        answered = [row.host for row in done.answered]
        parts = [f"rolled {app} back to version {version}"]
        if answered and not done.answered[0].static:
            parts += [f"it has answered on {_some(answered)}"]
            if host and host not in (*answered, *done.pinned):
                parts += [f"{host} has not started on it yet"]
        parts += [f"still pinned: {_some(list(done.pinned))}"] if done.pinned else []
        return "; ".join([*parts, *done.changes, *done.warnings])

    return await actor.act(f"Rolling {app} back to version {version}", "releases", work)


@router.post("/apps/{app}/variables")
async def change_variables(box: Box, who: Who, app: str, form: Form, actor: Acting) -> Response:
    name, host, is_removal = form.get("name", "").strip(), form.get("host"), "unset" in form

    async def work() -> str:
        scope = (await find_scope(box, who, app, host))[0].record
        who.remarks.extend(filter(None, [host]))
        # A secret stays one, so that a missed checkbox cannot put its new value on the page.
        is_secret = "secret" in form or name in scope.secrets
        if is_secret and not (is_removal or form.get("value")):
            raise BadInput("a secret needs a value")
        value = form.get("value", "").replace("\r\n", "\n")  # as a browser sends a line's end
        change = variables.VariableChange(
            set={} if is_removal else {name: value}, unset=[name] * is_removal
        )
        kind: variables.Kind = "secrets" if is_secret else "env"
        done = await variables.change_variables(box, who, app, kind, host, change)
        parts = [f"{'removed' if is_removal else 'set'} {name} for {host or app}"]
        parts += [f"restarted {_some(done.restarted)}"] if done.restarted else []
        parts += ["the build saw other values, so deploy again"] * done.needs_build
        parts += ["carlos.toml names it, so the next deploy undoes this"] * bool(done.from_file)
        return "; ".join(parts)

    return await actor.act("Changing the variables", "variables", work)


@router.post("/leave")
async def leave(request: Request, who: Who) -> Response:
    sessions.sign_out(request)
    return RedirectResponse("/", 303)


async def _app_at(box: Context, who: Caller, host: str) -> str:
    return (await find_instance(box, who, host))[0].name


def _fields(given: Mapping[str, str]) -> dict[str, str]:
    return {name: given.get(name, "").strip() for name in _FIELDS}


def _settings(fields: Mapping[str, str]) -> schedules.ScheduleSettings:
    when = fields["when"].removeprefix("every ")
    kind = "cron" if len(when.split()) > 2 or when.startswith(("@", "*")) else "every"
    if kind == "every" and fields["tz"]:
        raise BadInput("an interval has no time zone", "leave that empty, or give a cron line")
    given = {name: fields[name] or None for name in ("path", "command", "tz")}
    return schedules.ScheduleSettings.model_validate(given | {kind: when})


def _some(hosts: list[str]) -> str:
    return hosts[0] + f" and {len(hosts) - 1:,} more" * (len(hosts) > 1)
