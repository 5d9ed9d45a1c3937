"""What a box claims, given what its roster shows."""

import asyncio
from types import SimpleNamespace

import pytest

from carlos.catalog import Change, keys
from carlos.converge.mover import Mover
from carlos.core.fleet import Member, Owner, Presence
from carlos.fleet.roster import Roster
from carlos.system.clock import Clock

ME = Member(name="a", disk="d", address="", window=60, capacity=10, version="")
RECORDS = {
    keys.member("a"): ME,
    keys.presence("a"): Presence(disk="d", place="", lease=1),
    keys.owner("x"): Owner(box="a", disk="d", epoch=1, released=True),
}


@pytest.mark.parametrize(("under_way", "expected"), [({"x"}, []), (set(), ["x"])])
def test_a_box_claims_what_it_released_only_once_that_handover_has_ended(under_way, expected):
    roster, claimed = Roster(None, ME), []
    for key, record in RECORDS.items():
        roster._apply(Change(key, record.model_dump_json(), 1))

    async def take(instance_ids):
        claimed.extend(instance_ids)

    mover = Mover(
        SimpleNamespace(me=ME, roster=roster, held=set()),
        SimpleNamespace(instances={"x": None}),
        SimpleNamespace(take=take),
        SimpleNamespace(under_way=under_way),
        Clock(lambda: 0, lambda: 0),
    )
    asyncio.run(mover._step())
    assert claimed == expected
