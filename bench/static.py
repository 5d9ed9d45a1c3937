"""A small static file from the edge and from Caddy, each on one core."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.edge import Load, measure, report
from bench.support import BenchError, find_tools, free_port, poll, serving

SIZE = 10_000
LOAD = Load("A 10 kB static file", "/assets/app.js", SIZE, 64, "requests/s", 1, {"caddy": 2})

_CADDY = """
{{
    admin off
    auto_https off
}}
http://:{port} {{
    bind 127.0.0.1
    root * {root}
    file_server
}}
"""


def main() -> None:
    tools = find_tools("wrk", "caddy", "taskset")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchError("needs two cores: one for the server, and one for wrk")
    wrk = [tools["taskset"], "-c", str(cores[0]), tools["wrk"]]
    pinned = [tools["taskset"], "-c", str(cores[-1])]
    ports, console = {"carlos": free_port(), "caddy": free_port()}, free_port()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        (site := root / "bench").joinpath("assets").mkdir(parents=True)
        (site / "index.html").write_text("<script src=/assets/app.js></script>")
        (site / "assets/app.js").write_text(os.urandom(SIZE // 2).hex())

        carlos = [sys.executable, "-m", "carlos"]
        serve = [*pinned, *carlos, "serve", "--data", str(root / "data")]
        serve += ["--listen", f"127.0.0.1:{ports['carlos']}"]
        serve += ["--console-listen", f"127.0.0.1:{console}"]
        stack.enter_context(serving(serve, console, root / "carlos.log", {}))
        poll((root / "data/box/address").exists, "the box's start")
        # Any CARLOS_CONSOLE of the user's would send this deploy to their real box.
        env = {name: value for name, value in os.environ.items() if not name.startswith("CARLOS_")}
        env["CARLOS_DATA"] = str(root / "data")
        deploy = subprocess.run([*carlos, "deploy", site], env=env, capture_output=True, text=True)
        if deploy.returncode:
            raise BenchError(f"the site did not deploy:\n{deploy.stderr}")

        (root / "Caddyfile").write_text(_CADDY.format(root=site, port=ports["caddy"]))
        caddy = [*pinned, tools["caddy"], "run", "--config", str(root / "Caddyfile")]
        homes = {"XDG_CONFIG_HOME": str(root), "XDG_DATA_HOME": str(root)}
        stack.enter_context(serving(caddy, ports["caddy"], root / "caddy.log", homes))
        misses = report(LOAD, measure(wrk, LOAD, ports))
    if misses:
        raise BenchError("; ".join(misses))
