"""carlos serve"""

import logging
import time
from pathlib import Path
from typing import Annotated

import typer

from carlos.cli.options import RateSheet, read_rates
from carlos.core import names
from carlos.core.addresses import Address, parse_network
from carlos.core.durations import parse_duration
from carlos.core.errors import BadInput
from carlos.core.sizes import parse_size
from carlos.system.layout import Layout, default_data_directory


def serve(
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
        Path | None, typer.Option(help="For --recover: your copy of box/secret.key.")
    ] = None,
    rates: RateSheet = None,
    webhook_network: Annotated[
        list[str] | None, typer.Option(help="A private address or network that webhooks may call.")
    ] = None,
) -> None:
    """Run a box until SIGTERM or Ctrl-C."""
    # The server's imports would slow the start of every other command.
    from carlos.box import serve as box

    if key and not recover:
        raise BadInput("--key means nothing without --recover")
    options = box.Options(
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
        rates=read_rates(rates),
        webhook_networks=[parse_network(n, "webhook network") for n in webhook_network or ()],
    )
    logging.Formatter.converter = time.gmtime
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%SZ"
    )
    box.serve(options)
