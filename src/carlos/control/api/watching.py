"""Routes for logs, tick history and one-off commands."""

from base64 import b64encode

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from carlos.control.api.inputs import Box, Lines, Who
from carlos.control.api.live import Live, Say
from carlos.control.context import Listing, find_instance
from carlos.control.operations import commands, logs
from carlos.model.times import parse_moment

router = APIRouter()


@router.get("/apps/{app}/logs", response_model=Listing[logs.LogRow])
async def list_logs(
    box: Box,
    who: Who,
    app: str,
    host: str | None = None,
    since: str | None = None,
    grep: str = "",
    limit: Lines = 200,
    follow: bool = False,
) -> Response:
    start = 0 if since is None else parse_moment(since, box.clock.utc())
    selection = logs.Selection(app, host, start, grep, limit)
    if not follow:
        return JSONResponse((await logs.list_logs(box, who, selection)).model_dump())
    return Live(
        lambda say: logs.follow_logs(
            box, who, selection, lambda rows: say([row.model_dump() for row in rows])
        )
    )


@router.get("/apps/{app}/ticks")
async def tick_history(
    box: Box,
    who: Who,
    app: str,
    host: str | None = None,
    name: str | None = None,
    limit: Lines = 50,
) -> Listing[logs.TickRow]:
    return await logs.tick_history(box, who, app, host, name, limit)


@router.post("/hosts/{host}/run", response_model=commands.Exit)
async def run(box: Box, who: Who, host: str, command: commands.Command) -> Response:
    await find_instance(box, who, host)
    who.remarks.append(command.args[0])  # its arguments may hold a password

    async def work(say: Say) -> commands.Exit:
        return await commands.run(
            box, who, host, command, lambda stream, data: say([{stream: b64encode(data).decode()}])
        )

    return Live(work)
