"""Routes for instances: creating and deleting them, their domains, their logs and commands.

A host is unique, so the routes that need no app lie under /hosts.
"""

from base64 import b64encode
from typing import Annotated, Literal

from fastapi import Header
from starlette.responses import JSONResponse, Response

from carlos.control.api.data import download
from carlos.control.api.inputs import PAGE, AnyCaller, Box, Limit, Lines, Who
from carlos.control.api.routes import Routes
from carlos.control.api.streaming import Live, Say
from carlos.control.context import Listing, find_instance
from carlos.control.operations import (
    advice,
    commands,
    deleting,
    domains,
    instances,
    logs,
    queries,
    run_all,
    why,
)
from carlos.control.operations.instances import Deleted, InstanceRow, InstanceSettings
from carlos.model.times import parse_moment

routes = Routes()


@routes.get("/apps/{app}/instances")
async def list_instances(
    box: Box, who: Who, app: str, after: str = "", limit: Limit = PAGE
) -> Listing[InstanceRow]:
    return await instances.list_instances(box, who, app, after, limit)


@routes.put("/apps/{app}/instances/{host}")
async def create_instance(
    box: Box,
    who: Who,
    app: str,
    host: str,
    settings: InstanceSettings | None = None,
    if_none_match: Annotated[Literal["*"] | None, Header()] = None,
) -> instances.CreatedInstance:
    return await instances.create_instance(
        box, who, app, host, settings or InstanceSettings(), only_if_new=bool(if_none_match)
    )


@routes.delete("/apps/{app}/instances/{host}")
async def delete_instance(box: Box, who: Who, app: str, host: str, purge: bool = False) -> Deleted:
    return await deleting.delete_instance(box, who, app, host, purge=purge)


@routes.get("/kept")
async def list_kept(box: Box, who: AnyCaller) -> Listing[deleting.KeptRow]:
    return await deleting.list_kept(box, who)


@routes.delete("/kept/{host}")
async def purge_kept(box: Box, who: Who, host: str, app: str | None = None) -> Deleted:
    return await deleting.purge_kept(box, who, host, app)


@routes.post("/kept/{host}/undelete")
async def undelete(
    box: Box, who: Who, host: str, app: str | None = None, id: str | None = None
) -> InstanceRow:
    return await deleting.undelete(box, who, host, app, id)


@routes.get("/kept/{host}/data")
async def pull_kept(
    box: Box,
    who: Who,
    host: str,
    id: str | None = None,
    snapshot: int | None = None,
    at: str | None = None,
    dir: bool = False,
) -> Response:
    async with deleting.pulled(box, who, host, id, snapshot, as_archive=dir, at=at) as pulled:
        return download(pulled, is_archive=dir)


@routes.get("/hosts/{host}")
async def show_instance(box: Box, who: Who, host: str) -> InstanceRow:
    return await instances.show_instance(box, who, host)


@routes.get("/hosts/{host}/why")
async def explain(box: Box, who: Who, host: str) -> why.Explanation:
    return await advice.with_advice(box, who, await why.why(box, who, host))


@routes.get("/apps/{app}/domains")
async def list_domains(box: Box, who: Who, app: str) -> Listing[domains.DomainRow]:
    return await domains.list_domains(box, who, app)


@routes.put("/hosts/{host}/domains/{domain}")
async def attach_domain(box: Box, who: Who, host: str, domain: str) -> domains.DomainRow:
    return await domains.attach(box, who, host, domain)


@routes.delete("/hosts/{host}/domains/{domain}", status_code=204)
async def detach_domain(box: Box, who: Who, host: str, domain: str) -> None:
    await domains.detach(box, who, host, domain)


@routes.get("/apps/{app}/logs", response_model=Listing[logs.LogRow])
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


@routes.get("/apps/{app}/requests")
async def list_requests(
    box: Box,
    who: Who,
    app: str,
    host: str | None = None,
    since: str | None = None,
    after: float = 0,
    grep: str = "",
    limit: Lines = 200,
) -> Listing[logs.RequestRow]:
    start = after or (0 if since is None else parse_moment(since, box.clock.utc()))
    return await logs.list_requests(box, who, logs.Selection(app, host, start, grep, limit))


@routes.get("/apps/{app}/ticks")
async def tick_history(
    box: Box,
    who: Who,
    app: str,
    host: str | None = None,
    name: str | None = None,
    limit: Lines = 50,
) -> Listing[logs.TickRow]:
    return await logs.tick_history(box, who, app, host, name, limit)


@routes.post("/hosts/{host}/run", response_model=commands.Exit)
async def run(box: Box, who: Who, host: str, command: commands.Command) -> Response:
    await find_instance(box, who, host)
    who.remarks.append(command.args[0])  # its arguments may hold a password

    async def work(say: Say) -> commands.Exit:
        return await commands.run(
            box,
            who,
            host,
            command,
            lambda stream, data: say([{stream: b64encode(data).decode()}]),
            lambda news: say([news]),
        )

    return Live(work)


@routes.post("/apps/{app}/run", response_model=run_all.Summary)
async def run_on_all(box: Box, who: Who, app: str, command: run_all.CommandForAll) -> Response:
    records = await run_all.chosen(box, who, app, command)
    return Live(lambda say: run_all.run_all(box, who, records, command, say))


@routes.post("/apps/{app}/query", response_model=queries.Summary)
async def query(box: Box, who: Who, app: str, asked: queries.Query) -> Response:
    found, records = await queries.chosen(box, who, app, asked)
    return Live(lambda say: queries.query(box, found, records, asked, say))


@routes.post("/hosts/{host}/terminals/{key}", status_code=204)
async def type_into_terminal(
    box: Box, who: Who, host: str, key: str, given: commands.TerminalInput
) -> None:
    await commands.type_into(box, who, key, given)
