import pytest

from tests.support.fleet import Fleet


@pytest.fixture
def make_fleet(tmp_path):
    """Checks at the end that no box logged a traceback."""
    made = []

    def make(members=1):
        made.append(Fleet(tmp_path, members))
        return made[0]

    yield make
    for fleet in made:
        fleet.close()
        for box in fleet.started:
            print(f"--- {box.name}\n{box.log}")
        assert [box.name for box in fleet.started if "Traceback" in box.log] == []


@pytest.fixture
def fleet(make_fleet):
    return make_fleet()
