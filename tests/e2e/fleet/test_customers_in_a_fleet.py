"""Pins, a rollout that stops, db query and run --all, on instances that two boxes share."""

from tests.soak.customers import Customers
from tests.support.waiting import until


def test_the_customers_of_two_boxes(fleet):
    a, b = fleet.start_all(["a", "b"], idle="2s")
    customers = Customers([a, b], 7, failing_every=2)
    customers.run()
    assert customers.failures == []
    assert {row["box"] for row in a.json("instances", "list")} == {"a", "b"}

    b.cli("fleet", "drain", "a")  # so that some have their data in the store alone
    assert customers.wrong_rows() == []
    b.cli("instances", "create", "--host=copy.localhost", "--from=c0.localhost", "--expires=5s")
    until(lambda: a.api.get("/hosts/copy.localhost").status_code == 404, "the copy to expire")
