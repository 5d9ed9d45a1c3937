import pytest

from tests.soak.fleet import Soak


@pytest.mark.timeout(400)  # it waits for two leases to end, among other faults
def test_a_short_soak_of_a_fleet_loses_nothing_without_a_notice(tmp_path):
    soak = Soak(tmp_path, cycles=40, sleepers=6, seed=1)
    counts = soak.run()
    assert soak.failures == [], counts
    assert [name for name in soak.faults if not counts[f"faults: {name}"]] == []
