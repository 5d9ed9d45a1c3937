"""What `--allow-connect` takes, and where the edge is allowed."""

import pytest

from carlos.model.addresses import Address
from carlos.model.errors import BadInput
from carlos.model.reach import Destination, reach_of


@pytest.mark.parametrize(
    ("text", "meant"),
    [("10.1.2.3/8", ("10.0.0.0/8", 0)), ("127.0.0.1:5432", ("127.0.0.1/32", 5432))],
)
def test_an_address_or_a_network_may_have_a_port(text, meant):
    assert Destination.parse(text) == meant


@pytest.mark.parametrize("text", ["", "db", "::1", "10.0.0.1:0", "10.0.0.1:65536", "10.0.0/33"])
def test_anything_else_is_refused(text):
    with pytest.raises(BadInput, match="like 127"):
        Destination.parse(text)


@pytest.mark.parametrize(
    ("listen", "hosts"), [("::", ["127.0.0.1", "192.0.2.7"]), ("127.0.0.1", ["127.0.0.1"])]
)
def test_a_member_reaches_the_edges_port_only_where_the_edge_listens(listen, hosts):
    own, edge = ["127.0.0.1", "192.0.2.7"], Address(listen, 443)
    reach = reach_of(is_operator=False, named=[], edge=edge, own_addresses=own, name_servers=[])
    assert [*reach.allowed] == [(f"{host}/32", 443) for host in hosts]
    assert "192.0.2.7/32" in reach.closed
