"""The box, nginx and Caddy, side by side in front of one backend."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from getpass import getuser
from pathlib import Path

from bench.support import BenchError, free_port, poll, serving

HOST = "bench.localhost"
SMALL_BODY = "<p>hello, world" * 137  # 2 kB
LARGE_SIZE = 16 * 2**20

UNLOGGED = "no log"  # the box with its request log taken out
_WITHOUT_REQUEST_LOG = """
from carlos.cli.main import main
from carlos.edge.client import Client
from carlos.engine.instances import Instances
Client.log_line = Instances.log_request = staticmethod("".format)  # a call that costs nothing
main()
"""
_CARLOS = [sys.executable, "-m", "carlos"]

_NGINX = """
daemon off;
master_process off;
user {user};
pid {name}.pid;
error_log stderr;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    keepalive_requests 1000000000;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    {http}
}}
"""

_BACKEND = """
    sendfile on;
    server {{
        listen unix:@SOCKET@;
        location = / {{
            default_type "text/html; charset=utf-8";
            add_header X-Request-Id $request_id;
            add_header Cache-Control "private, no-cache";
            add_header Vary Cookie;
            add_header X-Frame-Options DENY;
            return 200 "{small}";
        }}
        location = /large {{ root {root}; }}
    }}
"""

# The same work as the edge: pooled connections, forwarding headers, and no spooling to disk.
_NGINX_PROXY = """
    upstream app {{ server unix:{socket}; keepalive 256; keepalive_requests 1000000000; }}
    server {{
        listen 127.0.0.1:{port};
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_set_header Host $http_host;
        proxy_set_header X-Forwarded-For $remote_addr;
        proxy_set_header X-Forwarded-Proto $scheme;
        proxy_set_header X-Forwarded-Host $http_host;
        proxy_buffering off;
        location / {{ proxy_pass http://app; }}
        location /large {{ proxy_pass http://app; proxy_buffer_size 256k; proxy_buffers 4 256k; }}
    }}
"""

_CADDY = """
{{
    admin off
    auto_https off
}}
http://:{port} {{
    bind 127.0.0.1
    reverse_proxy unix/{socket} {{
        transport http {{
            keepalive_idle_conns_per_host 256
            compression off
        }}
    }}
}}
"""


@contextmanager
def proxies(
    root: Path,
    tools: Mapping[str, str],
    proxy_core: int,
    backend_core: int,
    with_unlogged: bool = False,
) -> Iterator[dict[str, int]]:
    """Yields each proxy's port by its name."""
    ports = {"carlos": free_port(), "nginx": free_port(), "caddy": free_port()}
    with ExitStack() as running:

        def start(name: str, command: list[str], port: int, **env: str) -> None:
            pinned = [tools["taskset"], "-c", str(proxy_core), *command]
            running.enter_context(serving(pinned, port, root / f"{name}.log", env))

        console = free_port()
        serve = ["serve", "--data", str(root / "data"), "--idle", "15m"]
        serve += ["--listen", f"127.0.0.1:{ports['carlos']}"]
        serve += ["--console-listen", f"127.0.0.1:{console}"]
        (root / "backend").mkdir()
        serve += ["--allow-write", str(root / "backend")]
        start("carlos", [*_CARLOS, *serve], console)
        poll((root / "data/box/address").exists, "the box's start")
        socket = deploy_backend(root / "backend", root / "data", tools, backend_core)

        if with_unlogged:
            other, backend = root / "unlogged", root / "unlogged-backend"
            backend.mkdir()
            ports[UNLOGGED], console = free_port(), free_port()
            serve = ["serve", "--data", str(other / "data"), "--allow-write", str(backend)]
            serve += ["--listen", f"127.0.0.1:{ports[UNLOGGED]}"]
            serve += ["--console-listen", f"127.0.0.1:{console}"]
            start("unlogged", [sys.executable, "-c", _WITHOUT_REQUEST_LOG, *serve], console)
            poll((other / "data/box/address").exists, "the box's start")
            deploy_backend(backend, other / "data", tools, backend_core)

        http = _NGINX_PROXY.format(socket=socket, port=ports["nginx"])
        (root / "proxy.conf").write_text(_NGINX.format(name="proxy", user=getuser(), http=http))
        start("nginx", _nginx(tools, root, "proxy.conf"), ports["nginx"])

        (root / "Caddyfile").write_text(_CADDY.format(socket=socket, port=ports["caddy"]))
        caddy = [tools["caddy"], "run", "--config", str(root / "Caddyfile")]
        start("caddy", caddy, ports["caddy"], XDG_CONFIG_HOME=str(root), XDG_DATA_HOME=str(root))
        yield ports


def deploy_backend(
    root: Path, data: Path, tools: Mapping[str, str], core: int, command: list[str] = _CARLOS
) -> str:
    """Deploy nginx as an app, and return the socket that the box gave it."""
    (root / "large").write_bytes(os.urandom(LARGE_SIZE))
    http = _BACKEND.format(small=SMALL_BODY, root=root)
    (root / "backend.template").write_text(_NGINX.format(name="backend", user=getuser(), http=http))
    nginx = [tools["taskset"], "-c", str(core), *_nginx(tools, root, "backend.conf")]
    launcher = root / "backend"
    launcher.write_text(
        "#!/bin/sh\n"
        f"cd {shlex.quote(str(root))}\n"
        'printf %s "$CARLOS_SOCKET" > socket-path\n'
        'sed "s|@SOCKET@|$CARLOS_SOCKET|" backend.template > backend.conf\n'
        f"exec {shlex.join(nginx)}\n"
    )
    launcher.chmod(0o755)
    # Any CARLOS_CONSOLE of the user's would send this deploy to their real box.
    env = {name: value for name, value in os.environ.items() if not name.startswith("CARLOS_")}
    deploy = subprocess.run(
        [*command, "deploy", str(launcher), "--app", "bench"],
        env=env | {"CARLOS_DATA": str(data)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    if deploy.returncode:
        raise BenchError(f"the backend did not deploy:\n{deploy.stderr}")
    return (root / "socket-path").read_text()


def _nginx(tools: Mapping[str, str], root: Path, config: str) -> list[str]:
    return [tools["nginx"], "-e", "stderr", "-p", str(root), "-c", config]
