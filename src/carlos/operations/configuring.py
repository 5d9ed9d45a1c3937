"""Changing the settings that an app and an instance both have."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from carlos.catalog import Stored
from carlos.core import names
from carlos.core.errors import NotFound
from carlos.core.records import Configurable
from carlos.operations.context import Caller, Context, find_app, find_instance, ids_of

C = TypeVar("C", bound=Configurable)


async def find_scope(
    box: Context, caller: Caller, app_name: str, host: str | None
) -> tuple[Stored[Any], list[str]]:
    """The app's declaration or, with a host, that instance's, and the ids of those it governs."""
    app = await find_app(box, caller, app_name)
    if host is None:
        return app, ids_of(box, app.record)
    _, instance = await find_instance(box, caller, host, app_name)
    return instance, [instance.record.id]


def with_variables(
    box: Context, scope: C, kind: str, values: Mapping[str, str], unset: Collection[str] = ()
) -> C:
    names.environment(values, secret=kind == "secrets")
    if missing := [name for name in unset if name not in getattr(scope, kind)]:
        raise NotFound(
            f"{missing[0]!r} is not set there", "see `carlos env list` and `carlos secrets list`"
        )
    leaving = {*values, *unset}
    env = {name: value for name, value in scope.env.items() if name not in leaving}
    secrets = {name: sealed for name, sealed in scope.secrets.items() if name not in leaving}
    if kind == "env":
        env |= values
    else:
        secrets |= {
            name: box.vault.reseal(values[name], scope.secrets.get(name)) for name in values
        }
    names.require_room(
        sum(len(f"{name}={value}".encode()) for name, value in env.items())
        + sum(len(name) + 1 + box.vault.size_of(sealed) for name, sealed in secrets.items())
    )
    return scope.but(env=env, secrets=secrets)
