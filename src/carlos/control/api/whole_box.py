"""Routes that lie below no account."""

from fastapi import APIRouter, Depends, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from carlos.control.api.inputs import Box, Operator, may_read_metrics
from carlos.control.context import Listing
from carlos.control.operations import accounts, capacity
from carlos.control.reports import doctor
from carlos.model.checks import Check

router = APIRouter()


@router.get("/v1/whoami")
async def whoami(request: Request, box: Box) -> accounts.TokenRow:
    return await accounts.token_row(box, request.state.token)


@router.get("/v1/accounts")
async def list_accounts(box: Box, who: Operator) -> Listing[accounts.AccountRow]:
    return await accounts.list_accounts(box, who)


@router.post("/v1/accounts")
async def create_account(
    box: Box, who: Operator, settings: accounts.AccountSettings
) -> accounts.AccountRow:
    return await accounts.create_account(box, who, settings)


@router.get("/v1/capacity")
async def replay(
    box: Box, who: Operator, idle: str | None = None, since: str | None = None
) -> capacity.Capacity:
    return await capacity.capacity(box, who, idle, since)


@router.get("/v1/doctor")
async def examine(box: Box, who: Operator) -> Listing[Check]:
    store, jobs = box.services.store, box.services.jobs
    checks = await box.runtime.examine(jobs) + await doctor.examine(box.layout, store, jobs)
    return Listing(items=checks + [await check() for check in box.more_checks])


@router.get("/metrics", response_class=Response, dependencies=[Depends(may_read_metrics)])
async def metrics(box: Box) -> Response:
    return Response(await box.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
