"""A box whose installed version a test can change, and steady visitors for it."""

import http.client
import socket
import sys
import threading
import time
from contextlib import closing

from tests.support.waiting import until


def installed(directory, prelude=""):
    """The command for a carlos that first runs `prelude`. Call it again to install another."""
    script = directory / "carlos-installed"
    script.write_text(f"{prelude}\nfrom carlos.cli.main import main\nmain()\n")
    return [sys.executable, str(script)]


def as_systemd(*sockets):
    """A prelude that passes sockets as a socket unit does, at a first start."""
    numbers = [sock.fileno() for sock in sockets]
    return f"""
import fcntl, os, sys
if "LISTEN_PID" not in os.environ and "serve" in sys.argv:
    copies = [fcntl.fcntl(one, fcntl.F_DUPFD_CLOEXEC, 100) for one in {numbers}]
    for place, copy in enumerate(copies, 3):
        os.dup2(copy, place)
    os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="{len(sockets)}")
"""


def reload(box):
    """Reloads through the API, and waits for the new process."""
    before = box.log.count("serving apps on")
    box.call("POST", f"{box.console}/v1/reload")
    until(lambda: box.log.count("serving apps on") > before, "the reload", timeout=90)


def open_websocket(box, host):
    stream = socket.create_connection(("127.0.0.1", box.port), 60)
    upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a2V5"
    stream.sendall(f"GET /ws HTTP/1.1\r\nHost: {host}\r\n{upgrade}\r\n\r\n".encode())
    assert b" 101 " in stream.recv(4096)
    return stream


class Visitors:
    """Each inserts rows and never retries. Half keep their connection, and half make new ones."""

    def __init__(self, connect, host="app.localhost", how_many=4, pause=0.02):
        self.acknowledged, self.failures, self.longest_wait = [], [], 0
        self._connect, self._host, self._pause = connect, host, pause
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._visit, args=(n,)) for n in range(how_many)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.until_more()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def until_more(self):
        wanted = len(self.acknowledged) + 20
        until(lambda: len(self.acknowledged) >= wanted or self.failures, "more answers", 90)

    def _visit(self, number):
        with closing(self._connect()) as connection:
            while not self._stop.wait(self._pause):
                began, name = time.monotonic(), f"{number}-{time.monotonic_ns()}"
                try:
                    statement = f"INSERT INTO visits VALUES ('{name}')"
                    connection.request("POST", "/sql", statement, {"Host": self._host})
                    response = connection.getresponse()
                    body = response.read()
                    if response.status == 200:
                        self.acknowledged.append(name)
                    else:
                        self.failures.append((response.status, body))
                except (OSError, http.client.HTTPException) as error:
                    self.failures.append(repr(error))
                    connection.close()
                self.longest_wait = max(self.longest_wait, time.monotonic() - began)
                if number % 2:
                    connection.close()

    def lost(self, box):
        stored = {name for (name,) in box.sql("SELECT * FROM visits", self._host)}
        return set(self.acknowledged) - stored
