"""The soak of a single box: its apps and the box are killed, and no write may be lost."""

import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

from carlos.base.sandbox.kernel import pidfd_open, pidfd_send_signal
from tests.soak import BOX_IS_DOWN, deploy_writers
from tests.support.box import Box
from tests.support.waiting import until


class Soak:
    def __init__(self, directory, cycles, instances, kills_of_box, seed):
        self.directory, self.cycles, self.kills_of_box = directory, cycles, kills_of_box
        self.seed = seed
        self.hosts = [f"i{number}.localhost" for number in range(instances)]
        self.sent = {host: set() for host in self.hosts}
        self.acknowledged = {host: set() for host in self.hosts}
        self.counts = Counter()
        self.counting = threading.Lock()
        self.over = threading.Event()
        self.boxes = []

    @property
    def box(self):
        return self.boxes[-1]

    def run(self):
        self.start_box()
        try:
            deploy_writers(self.box, self.hosts)
            with ThreadPoolExecutor(len(self.hosts)) as pool:
                writers = [pool.submit(self.keep_writing, host) for host in self.hosts]
                try:
                    self.keep_killing_the_box(writers)
                finally:
                    self.over.set()
            for writer in writers:
                writer.result()
            self.audit()
        finally:
            self.box.stop()
        self.counts["tracebacks in the log"] = sum(box.log.count("Traceback") for box in self.boxes)
        return self.counts

    def start_box(self):
        self.boxes.append(Box(self.directory, "1s").start())

    def keep_killing_the_box(self, writers):
        rng = random.Random(self.seed)
        for cycles in [*sorted(rng.sample(range(1, self.cycles), self.kills_of_box)), None]:
            until(
                lambda cycles=cycles: (
                    self.counts["cycles"] >= (cycles or self.cycles)
                    or any(writer.done() for writer in writers)
                ),
                timeout=self.cycles * 10,
            )
            if cycles:
                time.sleep(rng.uniform(0, 0.3))  # to land in a park or a write
                self.box.stop(signal.SIGKILL)
                self.count("faults: box killed")
                self.start_box()

    def keep_writing(self, host):
        rng, numbers = random.Random(f"{self.seed} {host}"), count()
        while not self.over.is_set():
            try:
                self.cycle(host, rng, numbers)
            except BOX_IS_DOWN:
                time.sleep(0.1)

    def cycle(self, host, rng, numbers):
        pid = self.write(host, next(numbers))
        killer = None
        if pid and rng.random() < 0.25 and (outer := self.box.pid_of(pid)):
            killer = threading.Timer(rng.uniform(0, 0.03), self.kill_app, [pidfd_open(outer)])
            killer.start()
        for _ in range(rng.randint(3, 20)):
            self.write(host, next(numbers))
        if killer:
            killer.join()
        until(lambda: self.box.instance(host)["state"] in ("asleep", "failed"), timeout=60)
        time.sleep(rng.choice([0, 0.02, 0.3]))  # so that some wakes cancel a park
        if pid:
            self.count("cycles")

    def write(self, host, number):
        self.sent[host].add(number)
        response = self.box.request("PUT", f"/{number}", host=host)
        if response.status != 200:
            return None
        self.acknowledged[host].add(number)
        return int(response.body)

    def kill_app(self, handle):
        with suppress(ProcessLookupError):
            pidfd_send_signal(handle, signal.SIGKILL)
            self.count("faults: app killed")
        os.close(handle)

    def count(self, what):
        with self.counting:
            self.counts[what] += 1

    def audit(self):
        """Once from the local copies, and once from the store alone."""
        for host in self.hosts:
            self.counts["acknowledged writes"] += len(self.acknowledged[host])
            self.counts["notices"] += len(self.box.instance(host)["notices"])
        self.compare("")
        for host in self.hosts:
            self.box.until_parked(host)
            drill = self.box.call("POST", f"/hosts/{host}/verify", params={"all": True})
            self.counts["drill problems"] += len(drill["problems"])
            shutil.rmtree(Path(self.box.instance(host)["data_dir"]).parent)
        self.compare(" in the store")

    def compare(self, where):
        for host in self.hosts:
            found = set(self.box.get("/all", host=host).json())
            self.counts[f"acknowledged writes lost{where}"] += len(self.acknowledged[host] - found)
            self.counts[f"writes invented{where}"] += len(found - self.sent[host])


def failures(counts):
    wanted = ("cycles", "acknowledged writes", "faults: app killed", "faults: box killed")
    missing = [f"no {name}" for name in wanted if not counts[name]]
    return missing + [name for name, number in counts.items() if number and name not in wanted]
