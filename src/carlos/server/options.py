"""All that an operator chooses for `carlos serve`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from carlos.base.layout import Layout
from carlos.base.process.cgroups import Limits
from carlos.engine.fleet.membership import Joining
from carlos.model.addresses import Address, Network
from carlos.model.prices import Rates
from carlos.model.reach import Destination
from carlos.server.caddy import Tls


@dataclass(frozen=True)
class Options:
    layout: Layout
    listen: Address
    console_listen: Address
    window: float
    domain: str
    region: str
    trusted_proxies: Sequence[Network]
    store: str | None
    disk_budget: int | None
    recover: bool
    key: Path | None
    rates: Rates | None
    webhook_networks: Sequence[Network]
    isolation: bool
    readable: Sequence[Path]
    writable: Sequence[Path]
    allowed: Sequence[Destination]
    shares_credentials: bool
    accepts_weak_isolation: bool
    limits: Limits
    max_awake: int | None
    min_free_memory: int
    max_templates: int
    tls: Tls | None
    behind_https: bool
    fleet: Joining | None = None
    needs_isolation: str | None = None  # why the real box does, where a trial cannot tell
