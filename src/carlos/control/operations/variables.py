"""Variables and secrets, of an app or of one instance. A name is one or the other."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from pydantic import BaseModel

from carlos.control.context import Caller, Context, Listing, amend, find_app, find_instance, here
from carlos.control.operations.apps import ensure_app
from carlos.control.operations.configuring import Variables, find_scope
from carlos.control.operations.rollouts import running, see_through, try_on
from carlos.control.remote_calls import at_its_owner, at_their_owners
from carlos.engine.instance import Instance
from carlos.model import names
from carlos.model.errors import CarlosError, NotFound, WakeFailed
from carlos.model.lifecycle import COMMAND
from carlos.model.records import Configurable
from carlos.model.run_spec import RunSpec

Kind = Literal["env", "secrets"]
_COMMAND = "a change of variables"


class VariableRow(BaseModel):
    name: str
    value: str | None  # never a secret's
    host: str | None  # None: the whole app's


class VariableChange(BaseModel, extra="forbid"):
    set: dict[str, str] = {}
    unset: list[str] = []
    secrets: dict[str, str] = {}  # to set as secrets in the same change


class Changed(BaseModel):
    app_created: bool
    restarted: list[str]
    needs_build: bool  # the release's `build:` line saw other values
    from_file: list[str]  # the changed variables that the next deploy will set again


async def list_variables(
    box: Context, caller: Caller, app_name: str, kind: Kind, host: str | None
) -> Listing[VariableRow]:
    """An app's variables and, with a host, that instance's, which override them."""
    app = (await find_app(box, caller, app_name)).record
    scopes: dict[str | None, Configurable] = {None: app}
    if host is not None:
        instance = (await find_instance(box, caller, host, app_name))[1].record
        scopes[None], scopes[instance.host] = instance.scopes(app)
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
    """Set or unset variables.

    A missing app is created, because its first build may already need them.
    """
    env = names.environment(change.set) if kind == "env" else {}
    secrets = names.environment(
        change.secrets | (change.set if kind == "secrets" else {}), secret=True
    )
    caller.remarks.extend(f"+{name}" for name in (*env, *secrets))
    caller.remarks.extend(f"-{name[:80]}" for name in change.unset)
    created = False
    if host is None and (env or secrets):
        try:
            await find_app(box, caller, app_name)
        except NotFound:
            created = bool(await ensure_app(box, caller, app_name))
    scope, _ = await find_scope(box, caller, app_name, host)
    if missing := [name for name in change.unset if name not in getattr(scope.record, kind)]:
        raise NotFound(
            f"{missing[0][:80]!r} is not set there",
            "see `carlos env list` and `carlos secrets list`",
        )
    variables = Variables.sealed(box, scope.record, env, secrets, change.unset)
    restarted = await _roll_out(box, caller, app_name, host, variables)
    app = (await find_app(box, caller, app_name)).record
    release = box.declared.releases.get(app.release_id or "")
    needs_build = host is None and release is not None and release.has_stale_build(app)
    named = app.project_settings.env.keys() - app.secrets.keys() if host is None else set()
    from_file = sorted(variables.names & named)
    return Changed(
        app_created=created, restarted=restarted, needs_build=needs_build, from_file=from_file
    )


async def _roll_out(
    box: Context, caller: Caller, app_name: str, host: str | None, variables: Variables
) -> list[str]:
    """Apply a change of variables, and return the hosts that now run with it.

    A change that stops a working instance from starting is undone. An instance that is failing
    already does not count, because the change may be part of its fix.
    """
    scope, chosen = await find_scope(box, caller, app_name, host)
    overridden = sorted(variables.names) if host is None else []
    is_change = variables.applied_to(scope.record) != scope.record
    working = await first_to_try(box, chosen, overridden) if is_change else []
    if working:
        await _try_first(box, working[0][1], caller, app_name, host, variables)
    await _commit(box, caller, app_name, host, variables)
    awake = await running(box, chosen)
    were_serving = {instance_id for (_, is_down), instance_id in working if not is_down}
    try:
        rows = await see_through(box, [id for id in awake if id in were_serving], "change")
    except CarlosError as error:
        await _commit(box, caller, app_name, host, variables.undone_for(scope.record))
        error.hint += ", so it was undone"
        raise
    rows += await see_through(
        box, [id for id in awake if id not in were_serving], "recorded change"
    )
    return [row.host for row in rows]


async def first_to_try(
    box: Context, ids: list[str], changed: list[str]
) -> list[tuple[tuple[bool, bool], str]]:
    """The instances on which a change can be tried, with the best first."""
    try:
        return sorted(await _working(box, ids, changed))
    except CarlosError as error:
        if error.code != NotFound.code:
            raise
        return []  # in a rolling upgrade, an older owner cannot try a change first


@at_their_owners
async def _working(
    box: Context, ids: list[str], changed: list[str]
) -> list[tuple[tuple[bool, bool], str]]:
    """The instances that have started before and are not failing, each with its rank.

    The lowest rank is tried first. One that overrides a changed name or lacks the app's secrets
    would prove less, and a sleeper would have to wake.
    """

    def rank(instance: Instance) -> tuple[bool, bool]:
        own = {*instance.record.env, *instance.record.secrets}
        proves_less = not (own.isdisjoint(changed) and instance.record.gets_apps_secrets)
        return proves_less, instance.state.is_asleep

    found = here(box, ids)
    return [
        (rank(one), one.record.id) for one in found if one.state.last_good.release and _works(one)
    ]


@at_its_owner
async def _try_first(
    box: Context,
    instance_id: str,
    caller: Caller,
    app_name: str,
    host: str | None,
    variables: Variables,
) -> None:
    """Run the change on this instance alone, and commit it once that has answered."""

    def changed(declared: RunSpec) -> RunSpec:
        if host is None:
            return replace(declared, app=variables.applied_to(declared.app))
        return replace(declared, instance=variables.applied_to(declared.instance))

    commit = partial(_commit, box, caller, app_name, host, variables)
    await try_if_working(box.instances.find(instance_id), changed, commit, _COMMAND)


async def try_if_working(
    first: Instance,
    change: Callable[[RunSpec], RunSpec],
    commit: Callable[[], Awaitable[object]],
    command: str,
) -> None:
    """Try a change on an instance and commit it, unless the instance fails without it too."""
    # Wake it first, so that visitors are served meanwhile and a failure is the change's fault.
    with suppress(WakeFailed):
        (await first.enter(COMMAND, command)).leave()
    if not _works(first):
        return
    try:
        await try_on(first, change, commit, command)
    except WakeFailed as error:
        error.message = f"{first.record.host}: {error.message}"
        error.hint = "it started without this change, so nothing was changed"
        raise


async def _commit(
    box: Context, caller: Caller, app_name: str, host: str | None, variables: Variables
) -> None:
    scope, _ = await find_scope(box, caller, app_name, host)
    await amend(box, scope, variables.applied_to)


def _works(instance: Instance) -> bool:
    failure = instance.state.current_failure
    can_start = not (instance.state.is_set_back or instance.state.is_static)
    return can_start and (failure is None or failure.crash)
