import json

import pytest

from carlos.model.sleep import Facts, NextTimer, Reason, verdict
from carlos.model.timers import Timer


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        (Facts(0, 899.999, None), Reason.WINDOW),
        (Facts(0, 900, None), Reason.IDLE),
        (Facts(1, 9000, None), Reason.IN_FLIGHT),
        (Facts(0, 900, NextTimer("job", 900)), Reason.GUARD),
        (Facts(0, 900, NextTimer("job", 900.001)), Reason.IDLE),
        (Facts(0, 900, NextTimer("job", -5)), Reason.GUARD),
        (Facts(0, 9000, None, hibernates=False), Reason.ALWAYS_ON),
    ],
)
def test_the_verdict_either_side_of_each_threshold(facts, reason):
    assert verdict(facts, window=900) is reason


@pytest.mark.parametrize(
    ("fields", "holds"),
    [({}, False), ({"holds_awake": True}, True), ({"from_the_future": [1]}, False)],
)
def test_a_status_parses_with_and_without_holds_awake_and_keeps_unknown_fields(fields, holds):
    stored = {"instance_id": "1", "host": "a", "name": "job", "last_status": "ok", **fields}
    status = Timer.model_validate_json(json.dumps(stored))
    assert status.holds_awake is holds
    assert stored.items() <= status.but(last_code=200).model_dump().items()
