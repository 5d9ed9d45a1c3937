"""The soak of confirmed writes: a box and its disk are lost straight after an answer.

In each round two instances take writes at once, one with its database in WAL mode and one in
rollback mode. One of the answers is followed by the loss. All that either instance has ever
acknowledged must then come back from the store, and no notice excuses a lost write.
"""

import random
import shutil
import signal
import sys
import threading
from base64 import b64encode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice, product
from pathlib import Path

from carlos.db.catalog import keys
from carlos.db.catalog.etcd import ROOT
from tests.soak import BOX_IS_DOWN
from tests.support.box import Box
from tests.support.fleet import Fleet
from tests.support.minio import Minio

APP = Path(__file__).with_name("lost_disk_app.py")
JOURNALS = {"wal.localhost": "WAL", "rollback.localhost": "DELETE"}
KINDS = ("inserted", "updated", "appended", "overwritten", "renamed")
GROWING = ("inserted", "appended")
SLOTS = 20  # of the kinds that write in place
BACKUP_EVERY = 7  # rounds, so that the log builds on snapshots of every age


class Alone:
    """A single box, which is recovered from its store after each loss."""

    def __init__(self, directory, stack):
        self._directory, self._key = directory, directory / "secret.key"
        self._minio = Minio(directory / "minio").start()
        stack.callback(self._minio.stop)
        self._start()
        stack.callback(lambda: self.entrance.stop())
        shutil.copy(self.entrance.data / "box" / "secret.key", self._key)

    def owner(self, _host):
        return self.entrance

    def replace(self, _box):
        self._start("--recover", "--key", self._key)

    def _start(self, *options):
        options = ("--store", "s3://bucket", *options)
        self.entrance = Box(self._directory, "15m", *options, env=self._minio.env).start()


class InAFleet:
    """Two boxes. A lost one comes back with an empty disk, and either may take its instances."""

    def __init__(self, directory, stack):
        self._fleet = stack.enter_context(closing(Fleet(directory)))
        self._fleet.start_all("ab")

    @property
    def entrance(self):
        return self._fleet.any

    def owner(self, host):
        return self._fleet.owner(host)

    def replace(self, box):
        del self._fleet.boxes[box.name]
        self._end_lease(box.name)
        self._fleet.start(box.name)

    def _end_lease(self, name):
        """Do at once what etcd would do after 15 s, which would be most of a round's time."""
        etcd, key = self._fleet.etcd, b64encode((ROOT + keys.presence(name)).encode()).decode()
        (presence,) = etcd.call("kv/range", key=key)["kvs"]
        assert "header" in etcd.call("lease/revoke", ID=presence["lease"])


class Client:
    """Writes to one instance, one request at a time, and knows what that must hold."""

    def __init__(self, host, seed):
        self.host, self.random = host, random.Random(f"{seed} {host}")
        self.expected = {kind: {} for kind in KINDS}
        self.acknowledged = 0
        self._sent, self._unanswered = Counter(), None

    def write(self, box, kind=None):
        kind = kind or self.random.choice(KINDS)
        self._sent[kind] += 1
        number, held = self._sent[kind], self.expected[kind]
        slot = len(held) if kind in GROWING or len(held) < SLOTS else self.random.randrange(SLOTS)
        self._unanswered = kind, str(slot), number
        box.request("PUT", f"/{kind}/{number}/{slot}", host=self.host).json()
        held[str(slot)], self._unanswered = number, None
        self.acknowledged += 1

    def keep_writing(self, box, is_lost):
        try:
            while not is_lost.is_set():
                self.write(box)
        except BOX_IS_DOWN:
            if not is_lost.is_set():
                raise

    def problems(self, box):
        """How the instance differs from what it acknowledged. An unanswered write may be there."""
        answer = box.get("/all", host=self.host).json()
        if self._unanswered:
            (kind, slot, number), self._unanswered = self._unanswered, None
            if answer["found"][kind].get(slot) == number:
                self.expected[kind][slot] = number
        if answer["check"] != "ok":
            yield f"its database fails its check: {answer['check']}"
        for kind, expected in self.expected.items():
            found = answer["found"][kind]
            for slot in sorted(expected.keys() | found.keys()):
                if found.get(slot) != expected.get(slot):
                    yield f"{kind} slot {slot} holds {found.get(slot)}, not {expected.get(slot)}"


class Soak:
    def __init__(self, directory, setting, losses, seed):
        self.directory, self.setting, self.losses = directory, setting, losses
        self.clients = [Client(host, seed) for host in JOURNALS]
        self.counts, self.failures = Counter(), []

    def run(self):
        """Returns the counts. What went wrong is in `failures`."""
        with ExitStack() as stack:
            self.boxes = self.setting(self.directory, stack)
            self.deploy(self.boxes.entrance)
            last_writes = islice(cycle(product(KINDS, self.clients)), self.losses)
            for number, (kind, client) in enumerate(last_writes, 1):
                self.lose_disk(client, kind, backs_up=number % BACKUP_EVERY == 0)
                for one in self.clients:
                    self.fail(one.host, one.problems(self.boxes.entrance))
                if self.failures:
                    break
            for host in JOURNALS:
                drill = self.boxes.entrance.call("POST", f"/hosts/{host}/verify")
                self.fail(host, drill["problems"])
        self.counts["acknowledged writes"] = sum(one.acknowledged for one in self.clients)
        return self.counts

    def deploy(self, box):
        release = f"#!{sys.executable} -S\n{APP.read_text()}"
        box.call("POST", "/apps/app/deploy", params={"instance": False}, content=release)
        for host, journal in JOURNALS.items():
            box.call("PUT", f"/apps/app/instances/{host}", json={"env": {"JOURNAL": journal}})

    def lose_disk(self, client, kind, *, backs_up):
        box = self.boxes.owner(client.host)
        with self.others_writing(client, box) as is_lost:
            if backs_up:
                box.call("POST", f"/hosts/{client.host}/snapshots")
            for _ in range(client.random.randrange(12)):
                client.write(box)
            client.write(box, kind)
            box.process.send_signal(signal.SIGSTOP)  # finding what else to kill takes a moment
            is_lost.set()
            box.kill()
        box.api.close()
        shutil.rmtree(box.data)
        self.counts["disks lost"] += 1
        self.counts[f"disks lost, last write {kind}"] += 1
        if "Traceback" in box.log:
            self.fail("the box", [f"it logged {box.log[box.log.index('Traceback') :][:3000]}"])
        self.boxes.replace(box)

    @contextmanager
    def others_writing(self, client, box):
        is_lost, others = threading.Event(), [one for one in self.clients if one is not client]
        with ThreadPoolExecutor() as pool:
            writing = [pool.submit(one.keep_writing, box, is_lost) for one in others]
            try:
                yield is_lost
            finally:
                is_lost.set()
        for one in writing:
            one.result()

    def fail(self, subject, problems):
        losses = self.counts["disks lost"]
        self.failures += [f"after loss {losses}, {subject}: {problem}" for problem in problems]
