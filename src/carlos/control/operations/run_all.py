"""One command on each of an app's instances, a few at a time."""

from base64 import b64encode
from collections.abc import Awaitable, Callable

from pydantic import BaseModel, Field

from carlos.base.progress import News
from carlos.base.tasks import all_of
from carlos.control.context import Caller, Context, chosen_instances
from carlos.control.operations import commands
from carlos.control.remote_calls import once_at_its_owner
from carlos.engine.instance import Instance
from carlos.model.errors import BadInput, CarlosError, Conflict
from carlos.model.instance.messages import Sleep
from carlos.model.lifecycle import Cause, Ending, State
from carlos.model.records import InstanceRecord

MOST_OUTPUT = 256 * 1024  # of each stream of each instance, and it is the end that is kept


class CommandForAll(commands.Command):
    parallel: int = Field(4, ge=1, le=64)


class Outcome(BaseModel):
    host: str
    status: int | None = None
    failure: str | None = None  # why it has no status
    stdout: str = ""
    stderr: str = ""
    warnings: list[str] = []


class Summary(BaseModel):
    instances: int
    failed: list[str]


async def chosen(
    box: Context, caller: Caller, app_name: str, command: CommandForAll
) -> list[InstanceRecord]:
    """Check a command, and return the instances that it is for."""
    _, records = await chosen_instances(box, caller, app_name, None)
    caller.remarks.append(command.args[0])  # its arguments may hold a password
    commands.require_runnable(command)
    if command.terminal:
        raise BadInput("a command on all instances cannot have a terminal")
    if box.instances.effects.has_older_box:
        raise Conflict("a box of the fleet is too old for --all", "finish the upgrade")
    return records


async def run_all(
    box: Context,
    caller: Caller,
    records: list[InstanceRecord],
    command: CommandForAll,
    say: Callable[[list[News]], Awaitable[None]],
) -> Summary:
    """Say each instance's outcome as it comes. Cancelling this stops the commands."""
    waiting, total = iter(sorted(records, key=lambda record: record.host)), len(records)
    has_failed: dict[str, bool] = {}
    stdin = b64encode(command.stdin).decode()

    async def attempt(record: InstanceRecord) -> Outcome:
        try:
            return await _run_on(box, record.id, caller, command.args, stdin)
        except CarlosError as error:
            return Outcome(host=record.host, failure=error.message)

    async def work() -> None:
        for record in waiting:
            outcome = await attempt(record)
            has_failed[record.host] = outcome.status != 0
            await say([outcome.model_dump() | {"done": len(has_failed), "total": total}])

    await say([{"done": 0, "total": total}])
    await all_of(work() for _ in range(command.parallel))
    return Summary(instances=total, failed=sorted(filter(has_failed.__getitem__, has_failed)))


@once_at_its_owner
async def _run_on(
    box: Context, instance_id: str, caller: Caller, args: list[str], stdin: str
) -> Outcome:
    instance = box.instances.find(instance_id)
    outcome, cut = Outcome(host=instance.record.host), set()
    output = {"stdout": bytearray(), "stderr": bytearray()}

    async def keep(stream: str, piece: bytes) -> None:
        output[stream].extend(piece)
        if len(output[stream]) > MOST_OUTPUT:
            del output[stream][:-MOST_OUTPUT]
            cut.add(stream)

    async def hear(news: News) -> None:
        outcome.warnings.append(news["warning"])

    command = commands.Command.model_validate({"args": args, "stdin": stdin})
    was_asleep = instance.state.is_asleep or instance.state.process is State.STOPPING
    visited_at = instance.activity.visits.last_at
    try:
        outcome.status = (await commands.run_on(box, caller, instance, command, keep, hear)).status
    finally:
        if was_asleep and instance.activity.visits.last_at == visited_at:
            _put_back_to_sleep(box, instance)
    if was_asleep:  # so that `parallel` bounds the processes too
        await instance.until(lambda state: state.process is not State.STOPPING)
    outcome.stdout, outcome.stderr = (text.decode(errors="replace") for text in output.values())
    outcome.warnings += [f"only the last {MOST_OUTPUT // 1024} KiB of {n} are kept" for n in cut]
    return outcome


def _put_back_to_sleep(box: Context, instance: Instance) -> None:
    """End the window that the command's wake began. Work that is still open finishes first."""
    activity, woken_by = instance.activity, instance.state.woken_by
    if activity.hibernates and instance.serving and woken_by and woken_by[0] is Cause.COMMAND:
        activity.last_active = box.clock.monotonic() - box.sweeper.window
        if not activity.in_flight:
            instance.post(Sleep(Ending.COMMAND))
