"""`make run`: a box with a short window, and an app that wakes, ticks and sleeps."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

CARLOS = [sys.executable, "-m", "carlos"]
COUNTER = os.path.relpath(Path(__file__).parent / "counter" / "app.py")
PATIENCE = 60


def narrate(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(*arguments: str) -> None:
    print(f"$ carlos {shlex.join(arguments)}", flush=True)
    subprocess.run([*CARLOS, *arguments], check=True)


def listing(*arguments: str) -> list[dict[str, str]] | None:
    """None while the box does not answer."""
    result = subprocess.run([*CARLOS, *arguments, "--json"], capture_output=True, check=False)
    return json.loads(result.stdout) if result.returncode == 0 else None


def counter(*arguments: str) -> dict[str, str]:
    return (listing(*arguments, "--app", "counter") or [{}])[0]


def wait_for(box: subprocess.Popen[bytes], what: str, happened: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not happened():
        if box.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(0.3)


def visit(url: str) -> None:
    # Not every resolver knows *.localhost, as browsers and curl do.
    address = urlsplit(url)
    request = urllib.request.Request(
        f"http://127.0.0.1:{address.port}/", headers={"Host": address.netloc}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    print(f"$ curl {url}\n{direct.open(request).read().decode()}", end="", flush=True)


def tour(box: subprocess.Popen[bytes]) -> str:
    def until_asleep() -> None:
        wait_for(box, "a sleep", lambda: counter("instances", "list").get("state") == "asleep")

    wait_for(box, "the box", lambda: listing("apps", "list") is not None)
    narrate("Deploy an app. With no visitor it sleeps after the 3s window.")
    show("deploy", COUNTER, "--app", "counter")
    url = counter("instances", "list")["url"]
    until_asleep()

    narrate("A visitor wakes it.")
    visit(url)
    show("why", "counter.localhost")
    until_asleep()

    narrate("So does a tick, which is due within 15s. Then it sleeps again.")
    before = counter("schedule", "ls").get("last_at")
    show("schedule", "set", "-a", "counter", "--name", "count", "--path", "/tick", "--every", "15s")
    wait_for(box, "a tick", lambda: counter("schedule", "ls").get("last_at") != before)
    until_asleep()
    show("schedule", "ls")
    show("why", "counter.localhost")
    return url


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the box.")
    parser.add_argument("--data", default=".demo")
    options, for_the_box = parser.parse_known_args()
    os.environ["CARLOS_DATA"] = options.data
    os.environ.pop("CARLOS_CONSOLE", None)
    os.environ.pop("CARLOS_TOKEN", None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    narrate("Start a box. The lines that begin with a time are its log.")
    with subprocess.Popen([*CARLOS, "serve", "--idle", "3s", *for_the_box]) as box:
        try:
            url = tour(box)
            narrate(f"Your turn: open {url}. Ctrl-C stops the box. In another terminal, try")
            print(f"CARLOS_DATA={options.data} .venv/bin/carlos instances list\n", flush=True)
            box.wait()
        except KeyboardInterrupt:
            pass
        finally:
            box.terminate()
            box.wait()


if __name__ == "__main__":
    main()
