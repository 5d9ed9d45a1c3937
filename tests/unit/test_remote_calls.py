"""A call between boxes is named after its module and function, and old boxes use those names."""

import pytest

import carlos.control.api.application
import carlos.control.console.application  # noqa: F401
from carlos.control.remote_calls import find_call

RELEASED = """
accounts.acts accounts.states apps.forget_templates capacity.timeline console.looks
context.reach data.snapshot_rows fleet.report forecasts.measured instances.left_here
instances.one_row instances.rows instances.until_it_answers logs.entries logs.tell_new_entries
logs.ticks releases.in_use rollouts.best_to_go_first rollouts.in_turn rollouts.one_and_then_all
rollouts.running rollouts.running_or_failed rollouts.see_through schedules.request_runs
schedules.rows usage.metered why.explain
"""


@pytest.mark.parametrize("name", RELEASED.split())
def test_each_call_that_the_released_version_makes_is_still_known(name):
    assert find_call(name).name == name
