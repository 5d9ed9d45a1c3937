"""One read-only SQL statement on one instance or on all of an app's, which wakes none.

A sleeper's database is read where it lies. Any other is first copied, or restored from the store,
because the box never connects to a database that an app has open. The work goes in short rounds, so
that rows reach the member as they come and the box holds few of them.
"""

import asyncio
import json
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from carlos.base.jobs import Priority
from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import News
from carlos.base.tasks import all_of
from carlos.control.context import Caller, Context, chosen_instances, here
from carlos.control.remote_calls import at_their_owners
from carlos.engine.instance import Instance
from carlos.model.errors import BadInput, CarlosError, Conflict, NotFound
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy, InstanceState
from carlos.model.records import App, InstanceRecord
from carlos.model.times import MINUTE, format_duration, parse_duration
from carlos.runtime.query_reader import MOST_BYTES, NEEDS_RECOVERY
from carlos.storage.snapshots import databases
from carlos.storage.snapshots.restore import restore
from carlos.storage.snapshots.tree import find

LONGEST = 10 * MINUTE  # for all instances together
_READ_AT_ONCE = 1000
_COPIED_AT_ONCE = 4
_SAID_AT_ONCE = 2**14  # bytes, after which visitors get a turn
_MOST_OUTPUT = 16 * MOST_BYTES  # JSON may take twelve bytes for a character
_READER_ENDS_WITHIN = 30  # besides the time for one database

Answer = tuple[str, str]  # an instance's id, and the reader's lines for it


class Query(BaseModel, extra="forbid"):
    sql: str = Field(max_length=100_000)
    host: str | None = None  # all instances by default
    database: str | None = None  # a path in the data directory
    limit: int = Field(1000, ge=1, le=100_000)  # rows of each instance
    timeout: str = "5s"  # for each instance


class Summary(BaseModel):
    instances: int
    failed: int


class _Source(NamedTuple):
    instance_id: str
    directory: str
    name: str


async def chosen(
    box: Context, caller: Caller, app_name: str, asked: Query
) -> tuple[App, list[InstanceRecord]]:
    """Check a query, and return the app and the instances that it is for."""
    found = await chosen_instances(box, caller, app_name, asked.host)
    _check(box, asked)
    caller.remarks.append(asked.host or "all")  # the statement may hold a customer's details
    return found


async def query(
    box: Context,
    app: App,
    records: list[InstanceRecord],
    asked: Query,
    say: Callable[[list[News]], Awaitable[None]],
) -> Summary:
    """Say each instance's `columns` and `rows`, in one or more pieces, or its `failure`."""
    hosts = {one.id: one.host for one in sorted(records, key=lambda one: one.host)}
    waiting, deadline, failed = list(hosts), box.clock.monotonic() + LONGEST, 0
    while waiting:
        ids = waiting[:_READ_AT_ONCE]
        if box.clock.monotonic() > deadline:
            answers = _failures(ids, f"not asked, as {format_duration(LONGEST)} had passed")
        else:
            answers = await _some_answers(box, ids, app.id, asked)
        answers = answers or _failures(ids, "it is being moved or deleted, or its box has stopped")
        failed += await _pass_on(answers, hosts, say)
        answered = {instance_id for instance_id, _ in answers}
        waiting[:_READ_AT_ONCE] = [each for each in ids if each not in answered]
    return Summary(instances=len(hosts), failed=failed)


def _check(box: Context, asked: Query) -> None:
    if parse_duration(asked.timeout) > LONGEST:
        most = format_duration(LONGEST)
        raise BadInput(f"a timeout of {asked.timeout} is too long", f"expected at most {most}")
    name = asked.database
    if name is not None and (not name.isprintable() or {"", ".", ".."} & set(name.split("/"))):
        raise BadInput(f"{name!r} is not a path in the data directory", "expected one like app.db")
    if box.instances.effects.has_older_box:
        raise Conflict("a box of the fleet is too old for a query", "finish the upgrade")


def _failures(ids: list[str], reason: str) -> list[Answer]:
    return [(instance_id, json.dumps({"failure": reason})) for instance_id in ids]


async def _pass_on(
    answers: list[Answer], hosts: dict[str, str], say: Callable[[list[News]], Awaitable[None]]
) -> int:
    """Returns how many of the answers are failures."""
    unsaid: list[News] = []
    size = failed = 0
    for instance_id, lines in answers:
        for line in lines.split("\n"):
            unsaid.append(piece := {"host": hosts[instance_id], **json.loads(line)})
            size, failed = size + len(line), failed + ("failure" in piece)
            if size > _SAID_AT_ONCE:
                await say(unsaid)
                await asyncio.sleep(0)
                unsaid, size = [], 0
    if unsaid:
        await say(unsaid)
    return failed


@at_their_owners
async def _some_answers(box: Context, ids: list[str], app_id: str, asked: Query) -> list[Answer]:
    """One round, which answers for at least one of these instances if this box has any."""
    async with box.local_releases.lock(f"queries of {app_id}"):  # which bounds their processes
        if not (instances := here(box, ids)):
            return []
        app = instances[0].declared.app
        answers, unfit = await _in_place(box, app, instances, asked)
        return answers + await _from_copies(box, app, unfit[:_COPIED_AT_ONCE], asked)


async def _in_place(
    box: Context, app: App, instances: list[Instance], asked: Query
) -> tuple[list[Answer], list[Instance]]:
    """Read the databases that are at rest. Also returns the instances that need a copy."""
    positions = {one.record.id: one.state.local for one in instances if _is_at_rest(one.state)}
    root = box.layout.instances(app.id)
    sources = [
        _Source(one.record.id, f"{root}/{one.record.id}/data", _database(one.state, asked))
        for one in instances
        if one.record.id in positions
    ]
    readable = Path(sources[0].directory) if len(sources) == 1 else root
    read = dict(await _read(box, app, readable, sources, asked))
    answers, unfit = [], []
    for one in instances:
        state, id = one.state, one.record.id
        has_changed = not _is_at_rest(state) or state.local != positions.get(id)
        if has_changed or read.get(id) == NEEDS_RECOVERY:
            unfit.append(one)
        elif id in read:
            answers.append((id, read[id]))
    return answers, unfit


def _is_at_rest(state: InstanceState) -> bool:
    return state.copy is Copy.SOUND and not (state.job or state.is_staged)


def _database(state: InstanceState, asked: Query) -> str:
    known = state.status.databases
    return asked.database or (known[0] if len(known) == 1 else DATABASE_NAME)


async def _from_copies(
    box: Context, app: App, instances: list[Instance], asked: Query
) -> list[Answer]:
    if not instances:
        return []
    failures: list[Answer] = []
    sources: list[_Source] = []

    async def prepare(instance: Instance, work: Path) -> None:
        id, name = instance.record.id, _database(instance.state, asked)
        try:
            await _copy(box, instance, name, work / id)
            sources.append(_Source(id, str(work), f"{id}/{DATABASE_NAME}"))
        except CarlosError as error:
            failures.extend(_failures([id], str(error)))
        except OSError as error:
            failures.extend(_failures([id], f"cannot read or copy {name}: {error.strerror}"))

    with box.services.workspace() as work:
        await all_of(prepare(instance, work) for instance in instances)
        return failures + await _read(box, app, work, sources, asked)


async def _copy(box: Context, instance: Instance, name: str, work: Path) -> None:
    """Put an instance's database, whole and with no log beside it, in a new directory."""
    run = box.services.jobs.run
    work.mkdir()
    async with instance.holding(m.Read()):
        if fault := await instance.ask(m.Examine()):
            raise Conflict(fault)
        if instance.state.is_migrating:
            raise Conflict("a migration is under way")
        data = instance.data
        root = data.paths.data
        if instance.state.copy is Copy.ABSENT and data.stored:
            await run(Priority.URGENT, restore, data.series, data.stored, root := work / "data")
        with find(root, name) as found:  # a link would tell which files the box has elsewhere
            if found is None:
                raise NotFound(f"it has no {name}")
        with box.instances.effects.writers_of(instance.record) as writers:
            target = work / DATABASE_NAME
            await run(Priority.URGENT, databases.copy, root / name, name, target, writers)


async def _read(
    box: Context, app: App, readable: Path, sources: list[_Source], asked: Query
) -> list[Answer]:
    """The answers for the first of these databases, as far as one reader gets."""
    if not sources:
        return []
    seconds, output = parse_duration(asked.timeout), bytearray()
    order = {"sql": asked.sql, "rows": asked.limit, "seconds": seconds}
    order["databases"] = [source[1:] for source in sources]

    async def collect(stream: str, piece: bytes) -> None:
        if stream == "stdout" and len(output) < _MOST_OUTPUT:
            output.extend(piece)

    reader = box.runtime.start_query(app, [readable], json.dumps(order).encode())
    status = -signal.SIGALRM
    with suppress(TimeoutError):
        status = await asyncio.wait_for(reader.relay(collect), seconds + _READER_ENDS_WITHIN)
    ids = [source.instance_id for source in sources]
    answers = list(zip(ids, output.decode().split("\n\n")[:-1], strict=False))
    if status == 0 and answers:
        return answers
    if status == -signal.SIGALRM:
        reason = f"the statement took longer than {format_duration(seconds)}"
    else:
        reason = f"its reader {reader.process.ending()}"
    return answers + _failures(ids[len(answers) :][:1], reason)
