"""What a network of its own costs an app, and what a busy neighbour does.

The peer is a second box that cannot find slirp4netns, so that its apps share the machine's network.
"""

import re
import sys
import tempfile
import time
from contextlib import ExitStack
from getpass import getuser
from pathlib import Path
from statistics import median

from bench.edge import wrk_rate
from bench.support import BROWSER, BenchError, find_tools
from bench.support.tiny import first_byte
from bench.wake import until_at_rest
from carlos.base.process.tree import proportional_size
from tests.support.box import Box
from tests.support.waiting import descendants

ROOT = Path(__file__).parents[1]
WAKES, ROUNDS, AWAKE = 41, 15, 40
NGINX = """
daemon off; master_process off; user @USER@; pid @TMPDIR@/pid; error_log stderr; events {}
http {
    access_log off; keepalive_requests 1000000000;
    client_body_temp_path @TMPDIR@; proxy_temp_path @TMPDIR@; fastcgi_temp_path @TMPDIR@;
    uwsgi_temp_path @TMPDIR@; scgi_temp_path @TMPDIR@;
    server {
        listen 127.0.0.1:@PORT@;
        location / { return 200 hello; }
        location /close { keepalive_timeout 0; return 200 hello; }
    }
}
"""
BUSY = """
import hashlib, runpy, threading
for _ in range(16):  # each lets go of the interpreter's lock
    work = "sha256", b"", b"", 2**31 - 1
    threading.Thread(target=hashlib.pbkdf2_hmac, args=work, daemon=True).start()
runpy.run_path("app")["web"]()
"""


def main() -> None:
    tools = find_tools("wrk", "nginx", "slirp4netns")
    wheels = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(ROOT / ".tools/wheels")}
    with ExitStack() as stack:
        boxes = []
        for env in ({}, {"PATH": "/nonexistent"}):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            boxes.append(box := Box(directory, "1s", env=wheels | env).start())
            stack.callback(box.stop)
            deploy(box, tools["nginx"])
        if ["separate networks" in box.log for box in boxes] != [False, True]:
            raise BenchError("this machine cannot give apps networks; see `carlos doctor`")
        misses = [*wake(boxes), *edge(boxes, tools["wrk"]), *memory(boxes)]
        misses += beside_a_busy_one(boxes[0], tools["wrk"])
    if misses:
        raise BenchError("; ".join(misses))


def deploy(box: Box, nginx: str) -> None:
    flask = {path.name: path.read_text() for path in (ROOT / "tests/projects/flask").glob("*.*")}
    web = "gunicorn app:app --bind 127.0.0.1:$PORT"
    box.cli("deploy", box.project(web=web, files=flask), "--app", "flask")
    fill = '/bin/sed "s|@PORT@|$PORT|; s|@TMPDIR@|$TMPDIR|g" nginx.conf > $TMPDIR/conf'
    web = f"{fill}; exec {nginx} -e stderr -c $TMPDIR/conf"
    box.cli(
        "deploy",
        box.project(web=web, files={"nginx.conf": NGINX.replace("@USER@", getuser())}),
        "--app",
        "nginx",
    )


def wake(boxes: list[Box]) -> list[str]:
    rounds = []
    for turn in range(WAKES):
        for box in boxes:
            until_at_rest(box, "flask.localhost")
        order = boxes[:: -1 if turn % 2 else 1]
        took = {box: time.sleep(0.1) or first_byte(box.port, "flask.localhost") for box in order}
        rounds.append([took[box] for box in boxes])
    own, shared = map(median, zip(*rounds, strict=True))
    added = median(own - shared for own, shared in rounds)
    print(f"Flask's wake: {own:.1f} ms against {shared:.1f}; the median difference is {added:.1f}")
    return ["a network adds over 5 ms to a wake"] * (added > 5)


def edge(boxes: list[Box], wrk: str) -> list[str]:
    misses = []
    for path, how in (("/", "keeps connections"), ("/close", "closes each connection")):
        for box in boxes:
            box.call("PUT", "/apps/nginx/instances/nginx.localhost", json={"hibernate": False})
            rate(wrk, box, "nginx", path)
        rounds = [[rate(wrk, box, "nginx", path) for box in boxes] for _ in range(ROUNDS)]
        own, shared = map(median, zip(*rounds, strict=True))
        ratio = median(own / shared for own, shared in rounds)
        print(f"An app that {how}: {own:,.0f} requests/s against {shared:,.0f}; {ratio:.2f}x")
        misses += [f"a network costs over 5% where the app {how}"] * (ratio < 0.95)
    return misses


def memory(boxes: list[Box]) -> list[str]:
    """The PSS of all that a box has started, and what the kernel has taken meanwhile."""
    totals = []
    for box in boxes:
        before = of_the_kernel()
        for number in range(AWAKE):
            route = f"/apps/nginx/instances/{number}.nginx.localhost"
            box.call("PUT", route, json={"hibernate": False, "wait": True})
        totals.append(of_the_kernel() - before)
    for place, box in enumerate(boxes):
        totals[place] += sum(map(proportional_size, descendants(box.process.pid)))
    added = (totals[0] - totals[1]) / AWAKE / 10**6
    print(
        f"Memory for each of {AWAKE} instances, with its share of the helpers: {added:.2f} MB more"
    )
    return ["a network adds over 4 MB to an instance"] * (added > 4)


def of_the_kernel() -> int:
    sizes = re.findall(r"(?:Slab|Percpu|VmallocUsed): +(\d+)", Path("/proc/meminfo").read_text())
    return 1024 * sum(map(int, sizes))


def beside_a_busy_one(box: Box, wrk: str) -> list[str]:
    def flask() -> float:
        return median(rate(wrk, box, "flask", "/", connections=8) for _ in range(5))

    box.call(
        "PUT", "/apps/flask/instances/flask.localhost", json={"hibernate": False, "wait": True}
    )
    alone = flask()
    project = box.project(web=f"{sys.executable} busy.py", files={"busy.py": BUSY})
    box.cli("deploy", project, "--app", "busy", "--no-instance")
    box.call("PUT", "/apps/busy/instances/busy.localhost", json={"hibernate": False, "wait": True})
    beside = flask()
    print(f"Flask beside 16 busy threads: {beside:,.0f} requests/s of {alone:,.0f}", end="; ")
    print(f"{beside / alone:.2f}x")
    return ["a busy neighbour leaves under 0.4x"] * (beside < 0.4 * alone)


def rate(wrk: str, box: Box, app: str, path: str, connections: int = 64) -> float:
    options = ["-t1", f"-c{connections}", "-d1s"]
    options += [f"-H{name}: {value}" for name, value in BROWSER.items()]
    options.append(f"-HHost: {app}.localhost")
    return wrk_rate([wrk, *options, f"http://127.0.0.1:{box.port}{path}"])
