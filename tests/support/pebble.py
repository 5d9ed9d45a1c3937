"""A certificate authority on loopback, with a DNS server that sends every name there."""

import json
import os
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx

from tests.support.ports import free_port
from tests.support.waiting import until


@contextmanager
def pebble(directory):
    acme, management, dns, unused, http, https = (free_port() for _ in range(6))
    certificate, key = directory / "pebble.pem", directory / "pebble.key"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=pebble"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    settings = {
        "listenAddress": f"127.0.0.1:{acme}",
        "managementListenAddress": f"127.0.0.1:{management}",
        "certificate": str(certificate),
        "privateKey": str(key),
        "httpPort": http,
        "tlsPort": https,
    }
    (directory / "pebble.json").write_text(json.dumps({"pebble": settings}))
    only_dns = ["-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6="]
    commands = [
        [
            "pebble-challtestsrv",
            f"-dns01=127.0.0.1:{dns}",
            f"-management=127.0.0.1:{unused}",
            *only_dns,
        ],
        ["pebble", "-config", directory / "pebble.json", "-dnsserver", f"127.0.0.1:{dns}"],
    ]
    prompt = {"PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"}

    def root():
        with suppress(httpx.TransportError):
            trust = ssl.create_default_context(cafile=certificate)
            url = f"https://127.0.0.1:{management}/roots/0"
            return httpx.get(url, verify=trust, trust_env=False).text

    with ExitStack() as running, (directory / "pebble.log").open("w") as log:
        for command in commands:
            process = subprocess.Popen(command, env=os.environ | prompt, stdout=log, stderr=log)
            running.enter_context(process)
            running.callback(process.kill)
        (directory / "root.pem").write_text(until(root, "pebble to answer"))
        yield SimpleNamespace(
            http=http,
            https=https,
            root=directory / "root.pem",
            issued=lambda: (directory / "pebble.log").read_text().count("Issued certificate"),
            options=[
                *("--https-listen", f"127.0.0.1:{https}", "--http-listen", f"127.0.0.1:{http}"),
                *("--acme-directory", f"https://127.0.0.1:{acme}/dir", "--acme-ca", certificate),
            ],
        )
