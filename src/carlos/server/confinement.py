"""Turns the operator's options into what keeps apps apart, and refuses where that is too little."""

import logging
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

from carlos.base import files
from carlos.base.machine import total_memory
from carlos.base.process.cgroups import Cgroups, Limits
from carlos.base.process.confinement import Confinement
from carlos.base.process.isolation import Isolation
from carlos.model.addresses import Address
from carlos.model.sizes import parse_memory_limit
from carlos.runtime.releases import installers
from carlos.server.options import Options
from carlos.storage.store import DirectoryStore, Store

log = logging.getLogger(__name__)


def operators_limits(max_memory: str | None, max_processes: int) -> Limits:
    half = total_memory() // 2
    memory = half if max_memory is None else parse_memory_limit(max_memory)
    return Limits(memory, max_processes, group_memory=memory and max(memory, half))


def confine(options: Options, store: Store, sockets: Path) -> Confinement:
    """The options must have the addresses that were bound."""
    confinement = Confinement(None, Cgroups.claim(), options.limits)
    if options.isolation:
        confinement = Confinement.with_networks(
            _isolation(options, store, sockets),
            confinement.cgroups,
            options.limits,
            _edge(options),
            options.allowed,
        )
    accepts = options.accepts_weak_isolation or not options.isolation
    confinement = replace(confinement, accepts_gaps=accepts)
    if because := options.needs_isolation or _serving_others(options):
        confinement.require_whole(because)
    if gaps := confinement.gaps():
        log.warning("not enforced on apps here: %s; see `carlos doctor`", ", ".join(gaps))
    return confinement


def _isolation(options: Options, store: Store, sockets: Path) -> Isolation:
    etcd_key = options.fleet.etcd.certificate if options.fleet else None
    private = [options.layout.root, *filter(None, [options.key, etcd_key])]
    private += [store.root] if isinstance(store, DirectoryStore) else []
    private += [] if options.shares_credentials else installers.files_with_credentials()
    files.make_directory(options.layout.apps)
    covered = [sockets, options.layout.apps]
    return Isolation.on_this_machine(private, covered, options.readable, options.writable)


def _edge(options: Options) -> Address:
    """Where $CARLOS_URL leads."""
    if options.tls:
        return options.tls.https
    return Address("0.0.0.0", 443) if options.behind_https else options.listen


def _serving_others(options: Options) -> str | None:
    chosen = {
        "--listen": not ip_address(options.listen.host).is_loopback,
        "--console-listen": not ip_address(options.console_listen.host).is_loopback,
        "--tls": options.tls,
        "--behind-https": options.behind_https,
    }
    return next((serves_others(name) for name, is_chosen in chosen.items() if is_chosen), None)


def serves_others(option: str) -> str:
    return f"with {option} the box serves other machines"
