"""Real boxes, etcd members and MinIO on loopback, and a client that writes through them."""

import http.client
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tests.support.box import CARLOS, Box, run_cli
from tests.support.etcd import Cluster
from tests.support.minio import Minio
from tests.support.ports import free_port
from tests.support.relay import Relay
from tests.support.waiting import until

HOST = "app.localhost"
DOWN = ("stopped", "lost")


class Fleet:
    def __init__(self, directory, members=1):
        self.directory, self.boxes, self.started = directory, {}, []
        self.key = directory / "fleet.key"
        self.key.write_text(os.urandom(32).hex())
        with ExitStack() as stack:
            self.etcd = Cluster(directory / "etcd", members)
            stack.callback(self.etcd.stop)
            self.minio = Minio(directory / "minio").start()
            stack.callback(self.minio.stop)
            self.etcd.until_ready()
            self._stack = stack.pop_all()

    def options(self, name, **changes):
        options = {"etcd": ",".join(self.etcd.urls), "store": "s3://bucket/fleet", "key": self.key}
        options |= {"box": name, "advertise": f"127.0.0.1:{free_port()}"} | changes
        return [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value]

    def start(self, name, idle="15m", *flags, command=CARLOS, **changes):
        (home := self.directory / name).mkdir(exist_ok=True)
        options, shared = self.options(name, **changes), self.directory / "shared"
        box = Box(home, idle, *options, *flags, env=self.minio.env, command=command, shared=shared)
        box.name = name
        self.started.append(box)
        self.boxes[name] = box.start()
        until(self._have_all_met, "the boxes to meet")
        return box

    def refused(self, name, data, env=None, **changes):
        """The last line of a box that does not start."""
        addresses = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
        options = [*addresses, "--data", data, *self.options(name, **changes)]
        result = run_cli("serve", *options, env=self.minio.env | (env or {}))
        assert (result.returncode in (1, 2), "Traceback" in result.stderr) == (True, False)
        return result.stderr.splitlines()[-1]

    def relay(self, port):
        """It outlasts the boxes, which may need it to their end."""
        return self._stack.enter_context(closing(Relay(port)))

    def relay_to_etcd(self):
        return self.relay(int(self.etcd.urls[0].rpartition(":")[2]))

    def start_all(self, names, idle="15m"):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda name: self.start(name, idle), names))

    def stop(self, name):
        assert self.boxes.pop(name).stop() == 0

    def kill(self, name):
        self.boxes.pop(name).kill()

    def close(self):
        with self._stack, ThreadPoolExecutor() as pool:
            for box in self.started:
                box.process.send_signal(signal.SIGCONT)
            list(pool.map(Box.stop, self.started))

    def rows(self, box=None):
        box = box or self.any
        return {r["name"]: r for r in box.call("GET", f"{box.console}/v1/fleet/boxes")["items"]}

    @property
    def any(self):
        return next(iter(self.boxes.values()))

    def owner(self, host=HOST):
        return self.boxes[self.any.instance(host)["box"]]

    def others(self, host=HOST):
        owner = self.owner(host)
        return [box for box in self.boxes.values() if box is not owner]

    def _have_all_met(self):
        """Each box hears of a newcomer a moment after that has begun to serve."""
        boxes = dict(self.boxes)
        return all(
            boxes.keys() <= {name for name, row in rows.items() if row["state"] not in DOWN}
            for rows in map(self.rows, boxes.values())
        )


class Ack(NamedTuple):
    number: int
    at: float
    box: str  # whose disk it went to


class Writer:
    """Inserts rising numbers, one at a time, through each of the boxes in `through` in turn."""

    _numbers = count(1)

    def __init__(self, through, host=HOST):
        self.through, self._host = list(through), host
        self.acks, self.failures = [], []
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._write, daemon=True)
        self.through[0].sql("CREATE TABLE IF NOT EXISTS writes (number PRIMARY KEY)", host)

    def __enter__(self):
        self._thread.start()
        self.until_more()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def go_through(self, boxes):
        """Returns once no request is open on any other, as a load balancer would see to."""
        self.through = list(boxes)
        self.until_more(2)

    def until_more(self, how_many=20, timeout=60):
        wanted = len(self.acks) + how_many
        until(lambda: len(self.acks) >= wanted, "more acknowledged writes", timeout)

    def lost(self, box):
        stored = {number for (number,) in box.sql("SELECT number FROM writes", self._host)}
        return [ack for ack in self.acks if ack.number not in stored]

    def _write(self):
        while not self._stop.wait(0.02):
            number, through = next(self._numbers), self.through
            where = "SELECT file FROM pragma_database_list"
            statement = f"INSERT INTO writes VALUES ({number}) RETURNING ({where})"
            try:
                response = through[number % len(through)].request(
                    "POST", "/sql", statement, host=self._host
                )
            except (OSError, http.client.HTTPException) as error:
                self.failures.append((time.monotonic(), repr(error)))
                continue
            if response.status == 200:
                box = Path(json.loads(response.body)[0][0]).parents[6].name
                self.acks.append(Ack(number, time.monotonic(), box))
            else:
                self.failures.append((time.monotonic(), response.status, response.body))
