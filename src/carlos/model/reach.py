"""Which addresses an app may connect to."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Network
from typing import NamedTuple

from carlos.model.addresses import Address
from carlos.model.errors import BadInput

LOOPBACK = "127.0.0.0/8"
_DNS = 53
# Link-local addresses, where clouds serve a machine's credentials, and the same for Alibaba and
# Azure. The last is multicast and broadcast.
_CLOSED_TO_ALL = ("169.254.0.0/16", "100.100.100.200/32", "168.63.129.16/32", "224.0.0.0/3")
_PRIVATE = ("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16")


class Destination(NamedTuple):
    network: str  # like 10.0.0.0/8
    port: int = 0  # 0: any

    @classmethod
    def parse(cls, text: str) -> "Destination":
        match = re.fullmatch(r"(?a)([\d./]+)(?::([1-9]\d{0,4}))?", text)
        try:
            if match and int(match[2] or 0) <= 65535:
                return cls(str(IPv4Network(match[1], strict=False)), int(match[2] or 0))
        except ValueError:
            pass
        raise BadInput(
            f"bad address to allow, {text!r}",
            "expected an IPv4 address or network, perhaps with a port, like 127.0.0.1:5432 or "
            "10.0.0.0/8",
        )


class Reach(NamedTuple):
    """An app reaches every address but those that are closed. What is allowed comes first."""

    allowed: tuple[Destination, ...]
    closed: tuple[str, ...]


def reach_of(
    *,
    is_operator: bool,
    named: Sequence[Destination],
    edge: Address,
    own_addresses: Sequence[str],
    name_servers: Sequence[str],
) -> Reach:
    """`named` is from --allow-connect, and `own_addresses` are the machine's."""
    allowed = [*named, *(Destination(f"{server}/32", _DNS) for server in name_servers)]
    if is_operator:
        return Reach((*allowed, Destination(LOOPBACK)), _CLOSED_TO_ALL)
    is_one = edge.host in own_addresses or edge.host.startswith("127.")
    edges = [edge.host] if is_one else own_addresses
    allowed += [Destination(f"{host}/32", edge.port) for host in edges]
    # A connection to the machine's own public address would pass no firewall.
    own = [f"{address}/32" for address in own_addresses]
    closed = dict.fromkeys((*_CLOSED_TO_ALL, *_PRIVATE, LOOPBACK, *own))
    return Reach(tuple(allowed), tuple(closed))
