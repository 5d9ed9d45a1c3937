"""Routes for an account: its tokens, audit log, console link, usage and bill."""

from carlos.control.api.inputs import AnyCaller, Box, Lines, Who
from carlos.control.api.routes import Routes
from carlos.control.context import Listing
from carlos.control.operations import accounts, bills, console, usage

routes = Routes()


@routes.get("/tokens")
async def list_tokens(box: Box, who: Who) -> Listing[accounts.TokenRow]:
    return await accounts.list_tokens(box, who)


@routes.post("/tokens")
async def create_token(
    box: Box, who: Who, settings: accounts.TokenSettings | None = None
) -> accounts.NewToken:
    return await accounts.create_token(box, who, settings or accounts.TokenSettings())


@routes.delete("/tokens/{id}", status_code=204)
async def revoke_token(box: Box, who: Who, id: str) -> None:
    await accounts.revoke_token(box, who, id)


@routes.get("/audit")
async def list_audit(
    box: Box, who: Who, since: str | None = None, limit: Lines = 100
) -> Listing[accounts.AuditRow]:
    return await accounts.list_audit(box, who, since, limit)


@routes.post("/console-link")
async def open_console(box: Box, who: Who) -> console.SignInLink:
    return console.new_link(box, who)


@routes.get("/usage")
async def list_all_usage(
    box: Box, who: AnyCaller, since: str | None = None, until: str | None = None
) -> Listing[usage.UsageRow]:
    return await usage.list_usage(box, who, None, since, until)


@routes.get("/apps/{app}/usage")
async def list_usage(
    box: Box, who: Who, app: str, since: str | None = None, until: str | None = None
) -> Listing[usage.UsageRow]:
    return await usage.list_usage(box, who, app, since, until)


@routes.get("/bill")
async def bill(
    box: Box, who: Who, since: str | None = None, until: str | None = None
) -> bills.Bill:
    return await bills.bill(box, who, since, until)
