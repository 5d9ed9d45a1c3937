"""The client of one instance in the fleet's soak. It writes, imports, backs up and reads back."""

import os
import random
import signal
import sqlite3
import time
from contextlib import closing, suppress

from carlos.model.times import parse_time
from tests.soak import BOX_IS_DOWN
from tests.soak.ledger import Ledger
from tests.support.pids import outer_pid

NOTICES_OF_LOSS = ("was lost, so the data is what had reached the store", "the data went back to")
ANSWERS_WITHIN = 150  # longer than any fault lasts


class Client:
    def __init__(self, soak, host, *, lets_it_sleep):
        self.soak, self.host, self.lets_it_sleep = soak, host, lets_it_sleep
        self.random, self.ledger = random.Random(f"{soak.seed} {host}"), Ledger()
        self._routes = random.Random()  # apart, as timing decides how often a request is repeated

    @property
    def box(self):
        return self._routes.choice(list(self.soak.fleet.boxes.values()))

    def run(self):
        has_slept = False
        while not self.soak.over.is_set():
            self.compare()
            self.soak.count("cycles", has_slept)
            self.write_some()
            self.note_what_is_confirmed()
            if self.random.random() < 0.12:
                self.import_a_database()
            if self.random.random() < 0.12:
                self.back_up()
            if has_slept := self.lets_it_sleep:
                self.insist(self.is_asleep, "to sleep")
                time.sleep(self.random.choice([0, 0, 0.3, 1]))  # so that some wakes cancel a park

    def write_some(self):
        writes = self.random.randint(3, 12)
        kill_at = self.random.randrange(writes * 6)
        for turn in range(writes):
            number = self.ledger.send(time.time())
            with suppress(*BOX_IS_DOWN):
                response = self.box.request("PUT", f"/{number}", host=self.host)
                if response.status == 200:
                    self.ledger.acknowledge(number)
                    self.soak.count("acknowledged writes")
                    if turn == kill_at:
                        self.kill_app(int(response.body))
            time.sleep(0.01 if self.lets_it_sleep else 0.1)

    def note_what_is_confirmed(self):
        """From here on, no notice excuses the loss of these writes."""
        if (row := self.call("GET", "")) and row["durability"] == "confirmed":
            self.soak.count("confirmations")
            self.compare()  # what was lost before is not confirmed
            self.ledger.note_saved()

    def kill_app(self, inner):
        if pid := outer_pid(inner, os.getpid()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self.soak.count("faults: app killed")

    def import_a_database(self):
        self.compare()  # or the import would hide a loss
        number = self.ledger.send(time.time(), is_import=True)
        with closing(sqlite3.connect(":memory:")) as db:
            db.execute("CREATE TABLE writes (number INTEGER PRIMARY KEY, padding)")
            with db:
                db.execute("INSERT INTO writes VALUES (?, randomblob(2000))", (number,))
            content = db.serialize()
        if self.call("PUT", "/data", content=content):
            self.ledger.acknowledge(number)
            self.soak.count("acknowledged imports")

    def back_up(self):
        if self.call("POST", "/snapshots"):
            self.soak.count("acknowledged backups")
            self.compare()  # what was lost before the backup is not in it
            self.ledger.note_saved()

    def compare(self):
        asked_at, found = self.insist(self.read, "to answer")
        difference = self.ledger.compare(found, asked_at)
        self.fail_for("rows that nobody sent", difference.invented)
        self.fail_for("rows lost though the store had them", difference.saved_and_lost)
        if not (difference.lost or difference.returned):
            return
        if self.has_notice_since(difference.since):
            self.soak.count("rows lost with a notice", len(difference.lost))
        else:
            self.fail_for("rows lost without a notice", difference.lost)
            self.fail_for("rows back without a notice", difference.returned)

    def has_notice_since(self, moment):
        return any(
            parse_time(notice["at"]) >= int(moment) and words in notice["text"]
            for notice in self.insist(lambda: self.call("GET", ""), "to be shown")["notices"]
            for words in NOTICES_OF_LOSS
        )

    def fail_for(self, what, numbers):
        if numbers:
            self.soak.fail(f"{self.host}: {what}: {sorted(numbers)}")

    def read(self):
        asked_at = time.time()
        with suppress(*BOX_IS_DOWN):
            if (response := self.box.get("/all", host=self.host)).status == 200:
                return asked_at, set(response.json())
        return None

    def is_asleep(self):
        row = self.call("GET", "")
        return row and row["state"] in ("asleep", "failed")

    def call(self, method, path, **options):
        """The API's answer about this instance, or None if there was a refusal or no answer."""
        with suppress(*BOX_IS_DOWN):
            response = self.box.api.request(method, f"/hosts/{self.host}{path}", **options)
            return response.json() if response.is_success else None
        return None

    def insist(self, attempt, what):
        """As `until`, but slowly enough to leave the processor to the boxes."""
        deadline = time.monotonic() + ANSWERS_WITHIN
        while not (result := attempt()):
            assert time.monotonic() < deadline, f"gave up waiting for {self.host} {what}"
            time.sleep(0.4)
        return result
