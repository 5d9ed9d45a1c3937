"""The soak of a fleet: three boxes, etcd and MinIO, where nothing may be lost without a notice.

What an instance has shown as confirmed may not be lost at all.
The seed decides the order of the faults and what each client does. Timing decides the rest.
"""

import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

from tests.soak import deploy_writers
from tests.soak.client import ANSWERS_WITHIN, Client
from tests.support.fleet import Fleet
from tests.support.waiting import until

BOXES = "abc"
IDLE = "1s"
STEADY_WRITERS = 2
CYCLES_BETWEEN_FAULTS = 10


class Soak:
    def __init__(self, directory, cycles, sleepers, seed):
        self.directory, self.cycles, self.seed = directory, cycles, seed
        self.random = random.Random(seed)
        self.clients = [
            Client(self, f"i{number}.localhost", lets_it_sleep=number < sleepers)
            for number in range(sleepers + STEADY_WRITERS)
        ]
        self.faults = {
            "box killed": self.box_killed,
            "box killed and taken over": self.box_taken_over,
            "box killed with its disk": self.disk_lost,
            "box drained": self.box_drained,
        }
        self.counts, self.failures = Counter(), []
        self.over = threading.Event()
        self._counting = threading.Lock()

    def run(self):
        """Returns the counts. What went wrong is in `failures`."""
        with closing(Fleet(self.directory)) as self.fleet:
            self.fleet.start_all(BOXES, IDLE)
            deploy_writers(self.fleet.any, [client.host for client in self.clients])
            with ThreadPoolExecutor(len(self.clients)) as pool:
                running = [pool.submit(client.run) for client in self.clients]
                try:
                    self.cause_faults(running)
                finally:
                    self.over.set()
            for client in running:
                client.result()
            self.audit()
        for box in self.fleet.started:
            if "Traceback" in box.log:
                self.fail(f"box {box.name} logged: {box.log[box.log.index('Traceback') :][:3000]}")
        for what in (
            "acknowledged writes",
            "acknowledged imports",
            "confirmations",
            "faults: app killed",
        ):
            if not self.counts[what]:
                self.fail(f"there were no {what}")
        return self.counts

    def count(self, what, how_many=1):
        with self._counting:
            self.counts[what] += how_many

    def fail(self, message):
        self.failures.append(f"{time.strftime('%T', time.gmtime())} {message}")

    def cause_faults(self, running):
        """Each round has every fault once, and the store is down during one or two of them."""
        has_had_a_round = False
        while True:
            names = self.random.sample(list(self.faults), len(self.faults))
            in_outage = self.random.sample(names, self.random.randint(1, 2))
            for name in names:
                goal = self.counts["cycles"] + CYCLES_BETWEEN_FAULTS
                until(
                    lambda goal=goal: (
                        self.counts["cycles"] >= goal or any(one.done() for one in running)
                    ),
                    "more cycles",
                    2 * ANSWERS_WITHIN,
                )
                is_enough = has_had_a_round and self.counts["cycles"] >= self.cycles
                if is_enough or self.failures or any(one.done() for one in running):
                    return
                with self.store_down() if name in in_outage else nullcontext():
                    recover = self.faults[name](self.random.choice(BOXES))
                recover()
                self.count(f"faults: {name}")
            has_had_a_round = True

    # Each fault begins at once, and returns the function that ends it.

    def box_killed(self, name):
        self.fleet.kill(name)
        return lambda: self.fleet.start(name, IDLE)

    def box_taken_over(self, name):
        def return_with_old_copies():
            until(lambda: self.fleet.rows()[name]["state"] == "lost", "its lease to end", 60)
            self.fleet.start(name, IDLE)

        self.fleet.kill(name)
        return return_with_old_copies

    def disk_lost(self, name):
        data = self.fleet.boxes[name].data
        recover = self.box_killed(name)
        shutil.rmtree(data)
        return recover

    def box_drained(self, name):
        def restart():
            assert (answer := draining.result()).is_success, answer.text
            self.fleet.stop(name)
            self.fleet.start(name, IDLE)

        box, pool = self.fleet.any, ThreadPoolExecutor(1)
        route = f"{box.console}/v1/fleet/boxes/{name}/drain"
        draining = pool.submit(box.api.post, route, timeout=ANSWERS_WITHIN)
        pool.shutdown(wait=False)
        return restart

    @contextmanager
    def store_down(self):
        self.fleet.minio.stop()
        time.sleep(self.random.uniform(0, 3))  # so that unsaved writes gather
        yield
        time.sleep(self.random.uniform(0, 3))
        self.fleet.minio.start()
        self.count("faults: store down")

    def audit(self):
        """Compare once more, and then from the store alone, where a notice excuses nothing."""
        with ThreadPoolExecutor(len(self.clients)) as pool:
            list(pool.map(Client.compare, self.clients))
            for client in self.clients:
                client.ledger.note_saved()
            disks = [box.data for box in self.fleet.boxes.values()]
            list(pool.map(self.fleet.stop, BOXES))
            for disk in disks:
                shutil.rmtree(disk)
            self.fleet.start("fresh", IDLE)
            list(pool.map(Client.compare, self.clients))
        for client in self.clients:
            drill = self.fleet.any.call("POST", f"/hosts/{client.host}/verify?all=true")
            for problem in drill["problems"]:
                self.fail(f"{client.host}: the drill found that {problem}")
