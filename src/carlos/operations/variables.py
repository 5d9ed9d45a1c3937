"""Variables and secrets, of an app or of one instance. A name is one or the other."""

from typing import Literal

from pydantic import BaseModel

from carlos.core import names
from carlos.core.errors import NotFound
from carlos.core.records import Configurable
from carlos.operations.apps import ensure_app
from carlos.operations.configuring import find_scope, with_variables
from carlos.operations.context import (
    Caller,
    Context,
    Listing,
    amend,
    find_app,
    find_instance,
)
from carlos.operations.rollouts import running, see_through

Kind = Literal["env", "secrets"]


class VariableRow(BaseModel):
    name: str
    value: str | None  # never a secret's
    host: str | None  # None: the whole app's


class VariableChange(BaseModel, extra="forbid"):
    set: dict[str, str] = {}
    unset: list[str] = []


class Changed(BaseModel):
    app_created: bool
    restarted: list[str]


async def list_variables(
    box: Context, caller: Caller, app_name: str, kind: Kind, host: str | None
) -> Listing[VariableRow]:
    """The app's and, with a host, that instance's, which override them."""
    scopes: dict[str | None, Configurable] = {None: (await find_app(box, caller, app_name)).record}
    if host is not None:
        instance = (await find_instance(box, caller, host, app_name))[1].record
        scopes[instance.host] = instance
    rows: dict[str, VariableRow] = {}
    for owner, scope in scopes.items():
        for name in (*scope.env, *scope.secrets):
            rows.pop(name, None)
        for name in getattr(scope, kind):
            rows[name] = VariableRow(name=name, value=scope.env.get(name), host=owner)
    return Listing(items=[rows[name] for name in sorted(rows)])


async def change_variables(
    box: Context,
    caller: Caller,
    app_name: str,
    kind: Kind,
    host: str | None,
    change: VariableChange,
) -> Changed:
    """Creates a missing app, because its first build may already need them."""
    names.environment(change.set, secret=kind == "secrets")
    caller.remarks.extend([*(f"+{n}" for n in change.set), *(f"-{n[:80]}" for n in change.unset)])
    created = False
    if host is None and change.set:
        try:
            await find_app(box, caller, app_name)
        except NotFound:
            created = bool(await ensure_app(box, caller, app_name))

    scope, chosen = await find_scope(box, caller, app_name, host)
    await amend(box, scope, lambda old: with_variables(box, old, kind, change.set, change.unset))
    rows = await see_through(box, await running(box, chosen), "recorded change")
    return Changed(app_created=created, restarted=[row.host for row in rows])
