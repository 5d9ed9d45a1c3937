"""This box as one of several: its lease, who owns what, and the link to the others."""

from carlos.fleet.calls import PEER_HEADER, Calls, Gone, Unreachable
from carlos.fleet.link import BOX_ITSELF
from carlos.fleet.membership import Fleet, Joining, joined
from carlos.fleet.roster import Peer, Roster

__all__ = [
    "BOX_ITSELF",
    "PEER_HEADER",
    "Calls",
    "Fleet",
    "Gone",
    "Joining",
    "Peer",
    "Roster",
    "Unreachable",
    "joined",
]
