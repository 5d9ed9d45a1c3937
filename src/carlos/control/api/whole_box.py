"""Routes that lie below no account: those for the whole box, and for its fleet."""

from fastapi import Depends, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from carlos.control.api.inputs import Box, Operator, may_read_metrics
from carlos.control.api.routes import Routes
from carlos.control.api.streaming import Narrator
from carlos.control.context import Listing
from carlos.control.operations import accounts, capacity, domains, fleet
from carlos.control.reports import doctor
from carlos.engine.fleet.importing import Imported
from carlos.model.checks import Check

routes = Routes()


@routes.get("/v1/whoami")
async def whoami(request: Request, box: Box) -> accounts.TokenRow:
    return await accounts.token_row(box, request.state.token)


@routes.get("/v1/accounts")
async def list_accounts(box: Box, who: Operator) -> Listing[accounts.AccountRow]:
    return await accounts.list_accounts(box, who)


@routes.post("/v1/accounts")
async def create_account(
    box: Box, who: Operator, settings: accounts.AccountSettings
) -> accounts.AccountRow:
    return await accounts.create_account(box, who, settings)


@routes.patch("/v1/accounts/{name}")
async def set_account(
    box: Box, who: Operator, name: str, limits: accounts.AccountLimits
) -> accounts.AccountRow:
    return await accounts.set_account(box, who, name, limits)


@routes.get("/v1/held-domains")
async def list_held_domains(box: Box, who: Operator) -> Listing[domains.HeldRow]:
    return await domains.list_held(box, who)


@routes.delete("/v1/held-domains/{domain}", status_code=204)
async def free_domain(box: Box, who: Operator, domain: str) -> None:
    await domains.free(box, who, domain)


@routes.get("/v1/capacity")
async def replay(
    box: Box, who: Operator, idle: str | None = None, since: str | None = None
) -> capacity.Capacity:
    return await capacity.capacity(box, who, idle, since)


@routes.get("/v1/doctor")
async def examine(box: Box, who: Operator) -> Listing[Check]:
    store, jobs = box.services.store, box.services.jobs
    checks = await box.runtime.examine(jobs) + await doctor.examine(box.layout, store, jobs)
    return Listing(items=checks + [await check() for check in box.more_checks])


@routes.get("/metrics", response_class=Response, dependencies=[Depends(may_read_metrics)])
async def metrics(box: Box) -> Response:
    return Response(await box.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@routes.get("/v1/fleet/boxes")
async def list_boxes(box: Box, who: Operator) -> Listing[fleet.BoxRow]:
    return await fleet.list_boxes(box, who)


@routes.post("/v1/fleet/boxes/{name}/drain", response_model=fleet.Drained)
async def drain(request: Request, box: Box, who: Operator, name: str) -> Response:
    return await Narrator(request).tell_of(lambda: fleet.drain(box, who, name))


@routes.delete("/v1/fleet/boxes/{name}", status_code=204)
async def remove_box(box: Box, who: Operator, name: str, discard: bool = False) -> None:
    await fleet.remove(box, who, name, discard=discard)


@routes.post("/v1/fleet/import", response_model=Imported)
async def import_box(request: Request, box: Box, who: Operator, directory: str = "") -> Response:
    return await Narrator(request).tell_of(lambda: fleet.import_from(box, who, directory))
