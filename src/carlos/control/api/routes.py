"""A list of routes, which FastAPI sees only when the API is first used.

FastAPI examines each route as it is declared, which would add a tenth of a second to every start.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI

F = TypeVar("F", bound=Callable[..., Any])


class Routes:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._declared: list[tuple[str, str, Callable[..., Any], dict[str, Any]]] = []

    def add_to(self, api: FastAPI, prefix: str = "") -> None:
        for method, path, endpoint, options in self._declared:
            api.add_api_route(prefix + self._prefix + path, endpoint, methods=[method], **options)

    def get(self, path: str, **options: Any) -> Callable[[F], F]:
        return self._declare("GET", path, options)

    def put(self, path: str, **options: Any) -> Callable[[F], F]:
        return self._declare("PUT", path, options)

    def post(self, path: str, **options: Any) -> Callable[[F], F]:
        return self._declare("POST", path, options)

    def patch(self, path: str, **options: Any) -> Callable[[F], F]:
        return self._declare("PATCH", path, options)

    def delete(self, path: str, **options: Any) -> Callable[[F], F]:
        return self._declare("DELETE", path, options)

    def _declare(self, method: str, path: str, options: dict[str, Any]) -> Callable[[F], F]:
        def note(endpoint: F) -> F:
            self._declared.append((method, path, endpoint, options))
            return endpoint

        return note
