"""Puts the routes, the guard and the error shape together."""

from fastapi import FastAPI
from starlette.responses import PlainTextResponse

from carlos import __version__
from carlos.api import (
    apps,
    costs,
    data,
    errors,
    instances,
    releases,
    schedules,
    variables,
    watching,
)
from carlos.api.guard import Guard
from carlos.operations.context import Context
from carlos.system.tasks import Tasks


def create_api(box: Context, operator_token: str) -> FastAPI:
    api = FastAPI(
        title="carlos",
        version=__version__,
        openapi_url="/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        strict_content_type=False,  # so that `curl -d` works; no browser has the token to misuse
    )
    api.state.box = box
    api.state.operations = Tasks()  # those that outlive their request
    api.add_middleware(Guard, token=operator_token)
    errors.install(api)
    for routes in (apps, releases, variables, instances, schedules, data, watching, costs):
        api.include_router(routes.router, prefix="/v1/accounts/{account}")
    api.include_router(costs.of_the_box)

    @api.get("/healthz", include_in_schema=False)
    async def health() -> PlainTextResponse:
        return PlainTextResponse("ok\n")

    return api
