import pytest

from tests.soak.lost_disk import Alone, InAFleet, Soak


@pytest.mark.parametrize("setting", [Alone, InAFleet])
def test_a_disk_lost_straight_after_an_answer_loses_no_write(tmp_path, setting):
    soak = Soak(tmp_path, setting, losses=2, seed=1)
    assert (soak.run()["disks lost"], soak.failures) == (2, [])


def test_the_soak_finds_the_writes_that_an_unlogged_app_loses(tmp_path):
    class Unlogged(Soak):
        def deploy(self, box):
            super().deploy(box)
            box.call("PATCH", "/apps/app", json={"replicate": False})
            assert box.stop() == 0  # so that the store has the app and its setting
            box.start()

    soak = Unlogged(tmp_path, Alone, losses=1, seed=1)
    soak.run()
    assert any("wal.localhost: inserted slot 0 holds None" in one for one in soak.failures)
