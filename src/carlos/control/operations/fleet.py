"""The fleet: list, drain, remove and import."""

import asyncio
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from carlos.base import progress
from carlos.base.layout import Layout
from carlos.control.context import Caller, Context, Listing, named, until_observed
from carlos.control.operations.accounts import require_isolation
from carlos.control.remote_calls import on_every_box_that_answers
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, Stored, load
from carlos.engine.fleet.importing import Imported, import_box
from carlos.engine.fleet.membership import Fleet
from carlos.engine.fleet.view import FleetView, Peer
from carlos.model import names
from carlos.model.checks import Check, check_version
from carlos.model.errors import BadInput, Conflict, NotFound
from carlos.model.fleet import LEASE, BoxRecord
from carlos.model.records import InstanceRecord
from carlos.model.times import format_duration

_LOOK_EVERY = 0.2


class BoxRow(BaseModel):
    name: str
    state: Literal["up", "draining", "drained", "stopped", "lost"]
    address: str
    version: str
    window_seconds: float
    capacity: int
    instances: int
    awake: int
    store_error: str | None
    warnings: list[str]


class Drained(BaseModel):
    name: str
    moved: int


async def list_boxes(box: Context, caller: Caller) -> Listing[BoxRow]:
    fleet = _fleet(box, caller)
    view = fleet.view
    asked = view.others
    reports = {name: (awake, outage) for name, awake, outage in await _report(box)}
    silences = _silences(asked, reports)
    shares = view.shares(box.declared.instances)

    def row(record: BoxRecord) -> BoxRow:
        awake, outage = reports.get(record.name, (0, None))
        is_up = record.name in view.present
        when_up = ("draining" if shares[record.name] else "drained") if record.draining else "up"
        when_down = "stopped" if record.stopped else "lost"
        warnings = _other_windows(box, record) if is_up else _unsaved(box, record)
        if record.name == fleet.me.name and (refused := fleet.catalog.compaction_refused):
            warnings.append(refused)
        return BoxRow(
            name=record.name,
            state=when_up if is_up else when_down,
            address=record.address,
            version=record.version,
            window_seconds=record.window,
            capacity=record.capacity,
            instances=shares[record.name] if is_up else len(_waiting(box, record)),
            awake=awake,
            store_error=outage,
            warnings=[*warnings, *filter(None, [silences.get(record.name)])],
        )

    return Listing(items=[row(view.boxes[name]) for name in sorted(view.boxes)])


async def drain(box: Context, caller: Caller, name: str) -> Drained:
    """Move a box's instances to the others, and return once they are there.

    The box takes none until it is restarted.
    """
    view, stored = _fleet(box, caller).view, await _find(box, name)
    if (peer := view.present.get(name)) is None:
        raise Conflict(f"box {name} is down", "the others take its instances by themselves")
    taker = await _find(box, _a_taker(view, name).name)
    # The taker is a condition, so that two boxes cannot each count on the other.
    conditions = peer.presence.unchanged | stored.unchanged | taker.unchanged
    draining = stored.record.but(draining=True)
    if taker.record.draining or not await box.catalog.commit(
        conditions=conditions, puts={stored.key: draining}
    ):
        raise Conflict("the fleet changed meanwhile", "see `carlos fleet list`, and try again")
    return Drained(name=name, moved=await _until_empty(box, view, peer))


async def _until_empty(box: Context, view: FleetView, peer: Peer) -> int:
    seen: set[str] = set()
    last_told = None
    while True:
        seen.update(id for id in box.declared.instances if view.owner_of(id) is peer)
        left = [
            id for id in filter(box.declared.is_living, seen) if view.owner_of(id) in (peer, None)
        ]
        if not left and view.boxes[peer.name].draining:
            return len(seen)
        if peer.gone.is_set():
            raise Conflict(
                f"box {peer.name} left the fleet with {len(left)} instances still to move"
            )
        _a_taker(view, peer.name)
        outages = [outage for name, _, outage in await _report(box) if outage and name == peer.name]
        if (step := "; ".join([f"{len(left)} to move", *outages])) != last_told:
            progress.tell({"step": step})
            last_told = step
        await asyncio.sleep(_LOOK_EVERY)


def _a_taker(view: FleetView, besides: str) -> BoxRecord:
    for record in view.takers:
        if record.name != besides:
            return record
    raise Conflict(f"no other box could take the instances of {besides}", "start one")


async def remove(box: Context, caller: Caller, name: str, *, discard: bool) -> None:
    """Forgets a box that is down. Its usage stays in the bills."""
    _fleet(box, caller)
    stored, presence = await _find(box, name), keys.presence(name)
    for warning in [] if discard else _unsaved(box, stored.record):
        raise Conflict(warning, "start it, or pass --discard to give up their latest writes")
    if not await box.catalog.commit(conditions={presence: ABSENT}, deletes=[stored.key]):
        hint = f"drain it and stop it first; one that has died shows as up for {LEASE}s"
        raise Conflict(f"box {name} is up", hint)


async def import_from(box: Context, caller: Caller, directory: str) -> Imported:
    _fleet(box, caller)
    assert box.meters is not None
    if not directory.startswith("/") or "\0" in directory:
        raise BadInput(f"bad directory {directory!r}", "expected a full path on the box")
    async with box.local_releases.lock("imports"):
        check = partial(require_isolation, box, "the import would add members")
        source = Layout(Path(directory))
        imported = await import_box(source, box.services, box.vault, box.meters, check)
    for host in imported.hosts:
        if stored := await named(box, keys.host_name(host), InstanceRecord):
            await until_observed(box, stored.key, stored.record)
    return imported


async def check(box: Context) -> Check:
    """The check of the fleet for `carlos doctor`."""
    assert box.fleet is not None
    view, etcd = box.fleet.view, box.fleet.catalog.gateway.etcd
    lost = [n for n, m in view.boxes.items() if not (n in view.present or m.stopped)]
    warnings = [*_other_windows(box, box.fleet.me), *(f"box {name} is lost" for name in lost)]
    warnings += (line for record in view.boxes.values() for line in _unsaved(box, record))
    if not (etcd.user or etcd.certificate):
        warnings.append("etcd asks for no credentials, so any app could change the catalog")
    asked, answering = view.others, [name for name, *_ in await _report(box)]
    warnings += _silences(asked, answering).values()
    detail = "; ".join(warnings) or f"{len(answering)} boxes answer, on {etcd}"
    return Check("fleet", "warning" if warnings else "ok", detail)


async def check_etcd(box: Context) -> Check:
    """The check of etcd for `carlos doctor`."""
    assert box.fleet is not None
    catalog = box.fleet.catalog
    if catalog.compaction_refused:
        return Check("etcd", "failed", catalog.compaction_refused)
    return check_version("etcd", await catalog.gateway.version())


@on_every_box_that_answers
async def _report(box: Context) -> tuple[str, int, str | None]:
    assert box.fleet is not None
    awake = sum(not instance.state.is_asleep for instance in box.instances.living.values())
    return box.fleet.me.name, awake, box.instances.store_health.outage


def _silences(asked: list[Peer], answering: Collection[str]) -> dict[str, str]:
    return {
        peer.name: f"{peer.name} holds its lease but does not answer; "
        "unless it is stopping, check its --advertise and the firewall"
        for peer in asked
        if not (peer.name in answering or peer.gone.is_set())
    }


def _other_windows(box: Context, record: BoxRecord) -> list[str]:
    assert box.fleet is not None
    view = box.fleet.view
    return [
        f"{record.name} has a {format_duration(record.window)} window and {other.name} has "
        f"{format_duration(other.window)}, so an instance's cost depends on its box"
        for other in map(view.boxes.__getitem__, sorted(view.present))
        if other.window != record.window
    ][:1]


def _waiting(box: Context, record: BoxRecord) -> list[str]:
    return sorted(one.host for one in map(box.declared.instances.get, record.unsaved) if one)


def _unsaved(box: Context, record: BoxRecord) -> list[str]:
    if not (hosts := _waiting(box, record)):
        return []
    return [
        f"{record.name} stopped with data that is not in the store, and these wait for it: "
        f"{', '.join(hosts[:5])}{' and more' * (len(hosts) > 5)}"
    ]


def _fleet(box: Context, caller: Caller) -> Fleet:
    caller.require_operator()
    if box.fleet is None:
        raise Conflict("this box is not part of a fleet", "see docs/fleet.md")
    return box.fleet


async def _find(box: Context, name: str) -> Stored[BoxRecord]:
    if stored := await load(box.catalog, keys.box_record(names.box_name(name)), BoxRecord):
        return stored
    raise NotFound(f"no box named {name!r}", "see `carlos fleet list`")
