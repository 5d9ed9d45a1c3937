"""Builds the API from its routes, its middleware and its error handlers."""

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.responses import PlainTextResponse

from carlos import __version__
from carlos.base.tasks import Tasks
from carlos.control.api import accounts, apps, data, errors, instances, reloading, whole_box
from carlos.control.api.guard import Guard
from carlos.control.api.peers import FromPeers, ToOwners
from carlos.control.context import Context


def create_api(box: Context) -> FastAPI:
    """The API without its routes. Call `add_routes` before a request reaches them."""
    api = FastAPI(
        title="carlos",
        version=__version__,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # only for the document; see Guard
        openapi_url="/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        strict_content_type=False,  # so that `curl -d` works; no browser has the token to misuse
    )
    api.state.box = box
    api.state.operations = Tasks()  # those that outlive their request
    if box.fleet and box.router:
        api.add_middleware(ToOwners, box, box.fleet, box.router)
    api.add_middleware(Guard, box)
    if box.fleet:
        api.add_middleware(FromPeers, box, box.fleet)
    errors.install(api)
    return api


def add_routes(api: FastAPI) -> None:
    """This blocks."""
    for part in (apps, instances, data, accounts):
        part.routes.add_to(api, "/v1/accounts/{account}")
    whole_box.routes.add_to(api)
    reloading.routes.add_to(api)

    @api.get("/healthz", include_in_schema=False)
    async def health() -> PlainTextResponse:
        return PlainTextResponse("ok\n")
