"""All that an operator chooses for `carlos serve`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from carlos.box.caddy import Tls
from carlos.core.addresses import Address, Network
from carlos.core.prices import Rates
from carlos.fleet import Joining
from carlos.process import Limits
from carlos.system.layout import Layout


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
    limits: Limits
    max_awake: int | None
    min_free_memory: int
    max_templates: int
    tls: Tls | None
    behind_https: bool
    fleet: Joining | None = None
