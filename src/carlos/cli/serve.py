"""carlos serve, reload and doctor"""

import gc
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from carlos.base.layout import Layout, default_data_directory
from carlos.cli import login
from carlos.cli.client import Client, Refused
from carlos.cli.options import Json, RateSheet, read_rates, was_typed
from carlos.cli.output import say, say_json, say_table
from carlos.model import names
from carlos.model.addresses import LETS_ENCRYPT, Address, parse_network
from carlos.model.errors import BadInput, CarlosError, NotFound
from carlos.model.reach import Destination
from carlos.model.sizes import parse_size
from carlos.model.times import parse_duration

# Behind a socket unit, a box that keeps crashing refuses no connection.
_ANSWERS_WITHIN, _TRIED_WITHIN = 30, 180


def _for_all_apps(verb: str) -> Any:
    return typer.Option(exists=True, help=f"A path that every app may {verb}. Repeatable.")


def serve(
    context: typer.Context,
    data: Annotated[
        Path | None,
        typer.Option(envvar="CARLOS_DATA", help="[default: ~/.local/share/carlos]"),
    ] = None,
    listen: Annotated[str, typer.Option(help="Where visitors connect.")] = "127.0.0.1:8080",
    console_listen: Annotated[
        str, typer.Option(help="Where the API and the console are.")
    ] = "127.0.0.1:8081",
    idle: Annotated[
        str,
        typer.Option(envvar="CARLOS_HIBERNATE_IDLE", help="How long an idle instance stays awake."),
    ] = "15m",
    domain: Annotated[str, typer.Option(help="A new app gets APP.DOMAIN.")] = "localhost",
    region: Annotated[str, typer.Option(help="What apps see as CARLOS_REGION.")] = "local",
    trusted_proxy: Annotated[
        list[str] | None,
        typer.Option(help="An address or network whose X-Forwarded-* headers are believed."),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            envvar="CARLOS_STORE",
            help="For snapshots: a directory or s3://BUCKET/PREFIX. "
            "[default: the last one given, or else DATA/store]",
        ),
    ] = None,
    disk_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Past this, sleepers' local copies go.")
    ] = None,
    recover: Annotated[
        bool, typer.Option("--recover", help="First fill an empty --data from the store.")
    ] = False,
    key: Annotated[
        Path | None, typer.Option(help="For --recover or --etcd: a copy of box/secret.key.")
    ] = None,
    rates: RateSheet = None,
    webhook_network: Annotated[
        list[str] | None, typer.Option(help="A private address or network that webhooks may call.")
    ] = None,
    isolation: Annotated[bool, typer.Option(help="Keep apps from each other and the box.")] = True,
    allow_read: Annotated[list[Path] | None, _for_all_apps("read")] = None,
    allow_write: Annotated[list[Path] | None, _for_all_apps("write")] = None,
    allow_connect: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS[:PORT]",
            help="A loopback or private address or network that every app may reach. Repeatable.",
        ),
    ] = None,
    share_credentials: Annotated[
        bool, typer.Option("--share-index-credentials", help="Give yours to members' builds too.")
    ] = False,
    accept_weak_isolation: Annotated[
        bool,
        typer.Option(
            "--accept-weak-isolation", help="Serve others where apps cannot be kept apart."
        ),
    ] = False,
    max_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most for an instance, a build or a command. [default: half the machine's]",
        ),
    ] = None,
    max_processes: Annotated[
        int, typer.Option(min=8, max=2**22, help="Likewise; threads count.")
    ] = 1024,
    max_awake: Annotated[
        int | None, typer.Option(min=1, help="Past this, the longest idle sleeps early.")
    ] = None,
    min_free_memory: Annotated[
        str, typer.Option(metavar="SIZE", help="Below this, likewise.")
    ] = "100MB",
    max_templates: Annotated[int, typer.Option(min=0, help="For warm starts.")] = 16,
    tls: Annotated[bool, typer.Option("--tls", help="Run Caddy in front, for HTTPS.")] = False,
    https_listen: Annotated[str, typer.Option(help="For --tls.")] = "[::]:443",
    http_listen: Annotated[str, typer.Option(help="For --tls: challenges, redirects.")] = "[::]:80",
    acme_directory: Annotated[str, typer.Option(metavar="URL", help="For --tls.")] = LETS_ENCRYPT,
    acme_ca: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The PEM root of that URL.")
    ] = None,
    acme_email: Annotated[str | None, typer.Option(help="Given to the authority.")] = None,
    behind_https: Annotated[
        bool, typer.Option("--behind-https", help="Your own proxy serves apps on port 443.")
    ] = False,
    etcd: Annotated[
        str | None,
        typer.Option(metavar="URLS", help="Join the fleet on this etcd. Separate them by commas."),
    ] = None,
    box: Annotated[str | None, typer.Option(help="For --etcd: this box's name.")] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="For --etcd: where other boxes reach it.")
    ] = None,
    link_listen: Annotated[
        str | None, typer.Option(help="Where it listens for them. [default: --advertise]")
    ] = None,
    etcd_ca: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The PEM root of etcd's.")
    ] = None,
    etcd_cert: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A PEM certificate and key.")
    ] = None,
    log_format: Annotated[Literal["text", "json"], typer.Option()] = "text",
) -> None:
    """Run a box until SIGTERM or Ctrl-C."""
    if sys.platform != "linux":
        raise CarlosError(
            "`carlos serve` needs Linux",
            "run the box on a Linux machine, and sign in to it from here with `carlos auth login`",
        )
    if not (etcd or recover):  # which make garbage
        gc.disable()  # until the box serves
    # Above what a busy edge holds between two turns of the loop.
    gc.set_threshold(10_000)
    # The server's imports would slow the start of every other command.
    from carlos.db.catalog.gateway import Etcd
    from carlos.engine.fleet.membership import Joining
    from carlos.server.caddy import Tls
    from carlos.server.confinement import operators_limits
    from carlos.server.options import Options
    from carlos.server.serve import serve as run_box
    from carlos.server.serve import start_logging

    if key and not (recover or etcd):
        raise BadInput("--key means nothing without --recover or --etcd")
    fleet = None
    if etcd is not None:
        if not (box and advertise):
            raise BadInput("--etcd needs --box and --advertise")
        cluster = Etcd.parse(etcd, etcd_ca, etcd_cert, os.environ)
        fleet = Joining.of(cluster, box, advertise, link_listen, max_awake, key)
    elif any((box, advertise, link_listen, etcd_ca, etcd_cert)):
        raise BadInput("--box, --advertise and the like mean nothing without --etcd")
    for name in ("https_listen", "http_listen", "acme_directory", "acme_ca", "acme_email"):
        if not tls and was_typed(context, name):
            raise BadInput(f"--{name.replace('_', '-')} means nothing without --tls")
    ports = Address.parse(https_listen), Address.parse(http_listen)
    if tls and (names.host_name(domain) == "localhost" or not all(each.port for each in ports)):
        raise BadInput("--tls needs a --domain that leads to this machine, and fixed ports")
    options = Options(
        layout=Layout(data or default_data_directory()),
        listen=Address.parse(listen),
        console_listen=Address.parse(console_listen),
        window=parse_duration(idle),
        domain=names.host_name(domain),
        region=region,
        trusted_proxies=[parse_network(proxy, "proxy address") for proxy in trusted_proxy or ()],
        store=store,
        disk_budget=None if disk_budget is None else parse_size(disk_budget),
        recover=recover,
        key=key,
        max_awake=max_awake,
        min_free_memory=0 if min_free_memory == "none" else parse_size(min_free_memory),
        max_templates=max_templates,
        isolation=isolation,
        readable=allow_read or [],
        writable=allow_write or [],
        allowed=[Destination.parse(text) for text in allow_connect or ()],
        shares_credentials=share_credentials,
        accepts_weak_isolation=accept_weak_isolation,
        limits=operators_limits(max_memory, max_processes),
        tls=Tls(*ports, acme_directory, acme_ca, acme_email) if tls else None,
        behind_https=behind_https,
        fleet=fleet,
        rates=read_rates(rates) if rates else None,
        webhook_networks=[parse_network(n, "webhook network") for n in webhook_network or ()],
    )
    start_logging(as_json=log_format == "json")
    run_box(options)


def reload() -> None:
    """Replace the box's process with the installed version, and refuse no visitor."""
    client = Client()
    try:
        old = new = client.send("POST", "/v1/reload", timeout=_TRIED_WITHIN)
    except Refused as error:
        if error.code != NotFound.code:
            raise
        raise CarlosError(
            "the running version is too old to reload", "restart the box this once"
        ) from None
    failures = 0
    while new["started"] == old["started"] or new["box"] != old["box"]:  # as behind a balancer
        time.sleep(0.2)
        try:
            new, failures = client.send("GET", "/v1/process", timeout=_ANSWERS_WITHIN), 0
        except CarlosError as error:  # the old process closes its idle connections as it ends
            if (failures := failures + 1) == 3:
                raise CarlosError(
                    f"the box has not come back: {error.message}", "see its log for the cause"
                ) from None
    box = f"Box {new['box']}" if new["box"] else "The box"
    say(f"Reloaded. {box} runs carlos {new['version']}.")


def doctor(json: Json = False) -> None:
    """Try isolation and a snapshot, and check the disk, clock, store and versions of programs."""
    try:
        checks, note = Client().items("/v1/doctor"), None
    except login.NoBox:
        if sys.platform != "linux":
            raise
        from carlos.server.doctor import examine

        found = examine(login.local_layout(), os.environ.get("CARLOS_STORE"))
        checks = [asdict(check) for check in found]
        note = "no box is running, so this is for one started from this shell"
    if json:
        say_json(checks)
    else:
        marks = {"failed": "! failed"}
        rows = ([c["name"], marks.get(c["status"], c["status"]), c["detail"]] for c in checks)
        say_table(["CHECK", "STATUS", "DETAIL"], rows)
        if note:
            say(note)
    if any(check["status"] == "failed" for check in checks):
        raise typer.Exit(1)
