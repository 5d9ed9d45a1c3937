"""A return to a newer release leaves a sleeper owing the lines of the release that it replaces."""

import pytest

from carlos.control.operations import rollouts
from tests.simulation.engine.test_changes import deploy_beside, with_lines


@pytest.mark.parametrize("back", ["deploy", "rollback"])
@pytest.mark.parametrize("forth", ["deploy", "rollback"])
def test_after_going_back_and_forth(kept, back, forth):
    world = kept.world
    with_lines(world, v2="a", v3="b", v4="c")
    kept.park("old")
    deploy_beside(kept, "v2", "v3", "v4")
    for command, version in ((back, "v3"), (forth, "v4")):
        world.advance(1)
        if command == "deploy":
            world.deploy(version)
        else:
            world.do(rollouts.roll_back, "app", version)
    assert kept.read() == ["old", "v2", "v3", "v4"]
