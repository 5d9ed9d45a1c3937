from tests.soak.box import Soak, failures


def test_a_short_soak_loses_and_invents_nothing(tmp_path):
    counts = Soak(tmp_path, cycles=32, instances=4, kills_of_box=2, seed=1).run()
    assert failures(counts) == [], counts
