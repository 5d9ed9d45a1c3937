"""What sleepers cost, counted in reads and writes."""

import asyncio
from collections import Counter

import pytest

from carlos.base.database import Database
from carlos.control.operations import variables


@pytest.fixture
def transactions(monkeypatch):
    counts, transact = Counter(), Database.transact

    def counted(database, work):
        counts[database._path.stem] += 1
        return transact(database, work)

    monkeypatch.setattr(Database, "transact", counted)
    return counts


def test_a_start_a_change_and_a_sweep_cost_the_same_for_few_sleepers_as_for_many(
    make_world, transactions
):
    def cost(world):
        transactions.clear()
        world.stop()
        world.start()
        world.do(
            variables.change_variables, "app", "env", None, variables.VariableChange(set={"A": "1"})
        )
        world.advance(600)
        return transactions["catalog"] + transactions["registry"], len(
            asyncio.all_tasks(world.loop)
        )

    costs = []
    for count in (2, 80):
        world = make_world()
        for number in range(count):
            world.add(f"{number}.localhost")
        world.schedule(cron="@yearly")
        world.advance(600)
        costs.append(cost(world))
    assert costs[1][0] <= costs[0][0] + 5
    assert costs[1][1] == costs[0][1]
