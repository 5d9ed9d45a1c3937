"""The machine through seeded histories, and the simulation's own power to find a fault."""

from pathlib import Path

import pytest

from carlos.model.instance import machine
from tests.simulation.__main__ import run_watching_rules
from tests.simulation.faults import FAULTS, put_back
from tests.simulation.history import History
from tests.simulation.ledger import Violation

LINES = Path(__file__).with_name("failed_seeds.txt").read_text().splitlines()
FAILED_SEEDS = [int(seed) for line in LINES for seed in line.partition("#")[0].split()]


@pytest.mark.parametrize("seed", FAILED_SEEDS)
def test_a_seed_that_has_failed_passes(seed):
    History(seed).run()


def test_no_history_breaks_a_rule_and_every_rule_fires():
    violations, unfired = run_watching_rules(range(300))
    assert list(violations.values()) == []
    assert unfired.isdisjoint(rule.__name__ for rule in machine.RULES)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(300, 4300, 1000))
def test_nor_does_any_of_a_thousand_more(first):
    for seed in range(first, first + 1000):
        History(seed).run()


def test_a_seed_gives_the_same_history_each_time():
    first, second = History(7), History(7)
    first.run()
    second.run()
    assert [event[:3] for event in first.trace] == [event[:3] for event in second.trace]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_is_put_back_is_found(name):
    with put_back(fault := FAULTS[name]):
        for seed in range(5000):
            history = History(seed)
            history.commits_are_conditional = fault.commits_are_conditional
            try:
                history.run()
            except Violation as violation:
                if isinstance(violation.__cause__, Violation):  # and not a crash of the edited code
                    print(f"found in {seed + 1} seeds: {violation.__cause__}")
                    return
    pytest.fail("no history showed it")
