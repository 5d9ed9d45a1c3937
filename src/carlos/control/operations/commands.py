"""One-off commands, with an instance's release, environment and data."""

from pydantic import Base64Bytes, BaseModel, Field

from carlos.base.process.attached import Relay
from carlos.control.context import Caller, Context, find_instance
from carlos.db.journal.journal import EventKind
from carlos.model.errors import BadInput, TooMany
from carlos.model.lifecycle import COMMAND

MOST_AT_ONCE = 16  # each has limits of its own


class Command(BaseModel, extra="forbid"):
    args: list[str] = Field(min_length=1)
    stdin: Base64Bytes = b""


class Exit(BaseModel):
    status: int


async def run(box: Context, caller: Caller, host: str, command: Command, relay: Relay) -> Exit:
    """Run a command, which holds the instance awake as a tick does.

    Cancelling this stops the command.
    """
    if any("\0" in argument for argument in command.args):
        raise BadInput("an argument holds a NUL")
    record = (await find_instance(box, caller, host))[1].record
    began = box.clock.monotonic()
    request = await box.instances.find(record.id).enter(COMMAND, "run")
    try:
        app = request.app
        if len(app.commands) >= MOST_AT_ONCE:
            raise TooMany(f"{MOST_AT_ONCE} commands are already running on {record.host}")
        running = box.runtime.start_command(app.spec, app.server, command.args, command.stdin)
        app.commands.add(running.process)
        try:
            status = await running.relay(relay)
            if confirmation := request.confirmation():
                await confirmation
        finally:
            app.commands.discard(running.process)
    finally:
        request.leave()
    # Its arguments are left out of the log, as they may hold a password.
    ending, seconds = running.process.ending(), box.clock.monotonic() - began
    box.journal.record(
        record, EventKind.RAN, program=command.args[0], ending=ending, seconds=seconds
    )
    return Exit(status=status if status >= 0 else 128 - status)
