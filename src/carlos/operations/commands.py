"""One-off commands, with an instance's release, environment and data."""

from pydantic import Base64Bytes, BaseModel, Field

from carlos.core.errors import BadInput, TooMany
from carlos.journal import EventKind
from carlos.operations.context import Caller, Context, find_instance
from carlos.process import Relay

MOST_AT_ONCE = 16  # each has limits of its own


class Command(BaseModel, extra="forbid"):
    args: list[str] = Field(min_length=1)
    stdin: Base64Bytes = b""


class Exit(BaseModel):
    status: int


async def run(box: Context, caller: Caller, host: str, command: Command, relay: Relay) -> Exit:
    """Holds the instance awake as a tick does. Cancelling this stops the command."""
    if any("\0" in argument for argument in command.args):
        raise BadInput("an argument holds a NUL")
    record = (await find_instance(box, caller, host))[1].record
    began = box.clock.monotonic()
    stay = await box.activator.enter_for_command(record.id, "run")
    try:
        worker = stay.worker
        if len(worker.commands) >= MOST_AT_ONCE:
            raise TooMany(f"{MOST_AT_ONCE} commands are already running on {record.host}")
        running = box.runtime.start_command(
            worker.blueprint, worker.server, command.args, command.stdin
        )
        worker.commands.add(running.process)
        try:
            status = await running.relay(relay)
        finally:
            worker.commands.discard(running.process)
    finally:
        stay.leave()
    # Its arguments are left out of the log, as they may hold a password.
    ending, seconds = running.process.ending(), box.clock.monotonic() - began
    box.journal.record(
        record, EventKind.RAN, program=command.args[0], ending=ending, seconds=seconds
    )
    return Exit(status=status if status >= 0 else 128 - status)
