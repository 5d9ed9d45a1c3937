"""One-off commands, with an instance's release, environment and data."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from secrets import token_hex
from typing import Annotated

from pydantic import Base64Bytes, BaseModel, Field

from carlos.base.process.attached import Relay, Terminal
from carlos.base.progress import News
from carlos.control.context import Caller, Context, find_instance
from carlos.db.journal.journal import EventKind
from carlos.engine.app_process import OpenRequest
from carlos.engine.instance import Instance
from carlos.model.errors import BadInput, NotFound, TooMany, WakeFailed
from carlos.model.lifecycle import COMMAND, DEBUG

MOST_AT_ONCE = 16  # each has limits of its own

Size = Annotated[int, Field(ge=1, le=10_000)]
Tell = Callable[[News], Awaitable[None]]


class TerminalSettings(BaseModel, extra="forbid"):
    rows: Size = 24
    columns: Size = 80
    term: str = Field("xterm", pattern=r"^[\w.+-]{1,64}$")


class Command(BaseModel, extra="forbid"):
    args: list[str] = Field(min_length=1)
    stdin: Base64Bytes = b""
    terminal: TerminalSettings | None = None


class TerminalInput(BaseModel, extra="forbid"):
    keys: Base64Bytes = b""
    rows: Size | None = None
    columns: Size | None = None


class Exit(BaseModel):
    status: int


async def run(
    box: Context, caller: Caller, host: str, command: Command, relay: Relay, tell: Tell
) -> Exit:
    """Run a command, which holds the instance awake as a tick does.

    Cancelling this stops the command.
    """
    require_runnable(command)
    record = (await find_instance(box, caller, host))[1].record
    return await run_on(box, caller, box.instances.find(record.id), command, relay, tell)


def require_runnable(command: Command) -> None:
    if any("\0" in argument for argument in command.args):
        raise BadInput("an argument holds a NUL")


async def run_on(
    box: Context, caller: Caller, instance: Instance, command: Command, relay: Relay, tell: Tell
) -> Exit:
    record, began, key = instance.record, box.clock.monotonic(), token_hex(16)
    request = await _enter(instance)
    try:
        app, asked = request.app, command.terminal
        if trouble := instance.state.trouble:
            how = f"on version {app.spec.version}" if app is instance.serving else "without the app"
            await tell({"warning": f"running {how}, as {trouble.reason}"})
        if len(app.commands) >= MOST_AT_ONCE:
            raise TooMany(f"{MOST_AT_ONCE} commands are already running on {record.host}")
        stdin = Terminal(asked.rows, asked.columns, asked.term) if asked else command.stdin
        running = box.runtime.start_command(app.spec, app.server, command.args, stdin)
        app.commands.add(running.process)
        box.terminals[key, caller.token.id] = running
        try:
            status = await running.relay(relay, tell({"terminal": key}) if asked else None)
            if confirmation := request.confirmation():
                await confirmation
        finally:
            del box.terminals[key, caller.token.id]
            app.commands.discard(running.process)
    finally:
        request.leave()
    # Its arguments are left out of the log, as they may hold a password.
    ending, seconds = running.process.ending(), box.clock.monotonic() - began
    box.journal.record(
        record, EventKind.RAN, program=command.args[0], ending=ending, seconds=seconds
    )
    return Exit(status=status if status >= 0 else 128 - status)


async def type_into(box: Context, caller: Caller, key: str, given: TerminalInput) -> None:
    """Pass keys or a new size to a terminal that the same token has opened."""
    running = box.terminals.get((key, caller.token.id))
    if running is None:
        raise NotFound("no such terminal", "its command may have ended")
    if given.rows and given.columns:
        running.resize(given.rows, given.columns)
    await running.type(given.keys)


async def _enter(instance: Instance) -> OpenRequest:
    """Enter beside the app, or without it if it cannot start or keeps crashing."""
    state = instance.state
    failure = state.current_failure
    if not (failure and (not failure.crash or state.failures_in_a_row > 1)):
        with suppress(WakeFailed):
            return await instance.enter(COMMAND, "run")
    return await instance.enter(DEBUG, "run")
