"""Sleep and wake cycles of real processes under writes and faults. `make soak` runs them."""

import http.client
import sys
from pathlib import Path

import httpx

WRITER = Path(__file__).parents[1] / "support" / "writer.py"
BOX_IS_DOWN = (OSError, http.client.HTTPException, httpx.TransportError)


def deploy_writers(box, hosts):
    """Give each host an instance of the writer app. Every other one is in WAL mode."""
    release = f"#!{sys.executable} -S\n{WRITER.read_text()}"
    box.call("POST", "/apps/app/deploy", params={"instance": False}, content=release)
    for number, host in enumerate(hosts):
        env = {"JOURNAL": "DELETE" if number % 2 else "WAL"}
        box.call("PUT", f"/apps/app/instances/{host}", json={"env": env})
