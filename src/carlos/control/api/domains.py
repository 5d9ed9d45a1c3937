"""Routes for instances' other names."""

from fastapi import APIRouter

from carlos.control.api.inputs import Box, Who
from carlos.control.context import Listing
from carlos.control.operations import domains

router = APIRouter()


@router.get("/apps/{app}/domains")
async def list_domains(box: Box, who: Who, app: str) -> Listing[domains.DomainRow]:
    return await domains.list_domains(box, who, app)


@router.put("/hosts/{host}/domains/{domain}")
async def attach_domain(box: Box, who: Who, host: str, domain: str) -> domains.DomainRow:
    return await domains.attach(box, who, host, domain)


@router.delete("/hosts/{host}/domains/{domain}", status_code=204)
async def detach_domain(box: Box, who: Who, host: str, domain: str) -> None:
    await domains.detach(box, who, host, domain)
