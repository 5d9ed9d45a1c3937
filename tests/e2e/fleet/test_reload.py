"""A box of a fleet keeps its instances through a reload."""

from tests.support.reloading import Visitors, installed


def test_no_request_fails_at_the_owner_or_through_another_box(fleet, tmp_path):
    owner = fleet.start("a", command=installed(tmp_path))
    owner.deploy()
    owner.sql("CREATE TABLE visits (name)")
    other = fleet.start("b")
    with Visitors(owner.connect, how_many=2) as direct, Visitors(other.connect) as forwarded:
        assert "Box a runs carlos" in owner.cli("reload")
        direct.until_more()
        forwarded.until_more()
    assert direct.failures + forwarded.failures == []
    assert (fleet.owner(), "has left the fleet" in other.log) == (owner, False)
    owner.call("POST", "/apps/app/restart")  # it can still commit
    fleet.stop("a")
    assert direct.lost(other) | forwarded.lost(other) == set()
