from carlos.control.sign_in import FORGOTTEN_AFTER, Throttle


def test_repeated_failures_are_slowed_for_that_client_alone_and_not_for_ever():
    throttle = Throttle()
    pauses = [throttle.pause_after_failure("a", now) for now in range(12)]
    assert pauses == [0, 0, 0, 0, 0, 0.25, 0.5, 1, 2, 2, 2, 2]
    assert throttle.pause_after_failure("b", 12) == 0
    assert throttle.pause_after_failure("a", 12 + FORGOTTEN_AFTER) == 0
