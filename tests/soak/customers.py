"""A release to three of 200 customers, its promotion, and a second release that stops itself."""

import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from tests.support.box import Box
from tests.support.waiting import until

# It fails only after it has done harm, which the box must undo.
MIGRATION = """
import os, sqlite3, sys
version, fails = sys.argv[1], os.environ["CARLOS_HOST"] in sys.argv[2:]
with sqlite3.connect(os.environ["CARLOS_DB"]) as db:
    db.execute("DELETE FROM notes" if fails else f"INSERT INTO notes VALUES ('{version}')")
sys.exit(fails)
"""


class Customers:
    def __init__(self, boxes, count, failing_every=5):
        self.boxes, self.box = boxes, boxes[0]
        self.hosts = [f"c{number}.localhost" for number in range(count)]
        self.failing = self.hosts[1::failing_every]
        self.written = defaultdict(list)
        self.counts, self.failures = Counter(), []

    def run(self):
        box, hosts, few = self.box, self.hosts, self.hosts[:3]
        box.cli("deploy", box.project(version="v1"), "--app=app", "--version=v1", "--no-instance")
        self.each(lambda host: box.call("PUT", f"/apps/app/instances/{host}"))
        self.each(lambda host: box.sql("CREATE TABLE notes (text)", host))
        self.expect("at first", self.visit_all(), dict.fromkeys(hosts, "v1"))

        box.cli(*self.deploy("v2"), *(f"--only={host}" for host in few))
        self.expect("after --only", self.running(), {"v2": 3, "v1": len(hosts) - 3})
        self.boxes[-1].cli("rollback", "--only", few[0])
        served = self.visit_all()
        self.expect("after the rollback", [h for h in hosts if served[h] != "v1"], few[1:])
        self.boxes[-1].cli("promote", "v2")
        box.cli("run", "--all", "--", "true")
        until(lambda: self.running() == {"v2": len(hosts)}, "the promotion", timeout=120)
        self.expect("after the promotion", self.visit_all(), dict.fromkeys(hosts, "v2"))
        self.expect("pins", [row["pinned"] for row in box.json("releases")], [[], []])

        until(lambda: self.states() == {"asleep"}, "all to sleep", timeout=120)
        self.visit(hosts[0])  # the deploy tries one that is awake
        box.cli(*self.deploy("v3", *self.failing))
        served = {host: self.visit(host) for host in hosts}
        until(lambda: "has stopped" in box.cli("releases"), "the rollout to stop")
        took = [host for host in hosts if served[host] == "v3"]
        self.expect("after the stop", self.visit_all(), served)
        self.expect("counts", self.running(), {"v3": len(took), "v2": len(hosts) - len(took)})
        self.expect("failing on v3", set(took) & set(self.failing), set())
        failed = [row["host"] for row in box.json("instances", "list") if row["reason"]]
        self.expect("at most four failed", len(failed) <= 4, True)
        self.took = took
        self.expect("customers with wrong rows", self.wrong_rows(), [])
        self.counts.update(
            {
                "customers": len(hosts),
                "rows that were acknowledged": sum(map(len, self.written.values())),
                "took the bad release": len(took),
                "failed on it": len(failed),
                "never tried it": len(hosts) - len(took) - len(failed),
            }
        )
        return self.counts

    def deploy(self, version, *failing):
        line = f"release: {sys.executable} -S migrate.py {version} {' '.join(failing)}"
        project = self.box.project(line, version=version, files={"migrate.py": MIGRATION})
        return "deploy", project, "--app=app", f"--version={version}"

    def visit(self, host):
        """Write a row, and return the version that serves."""
        text = f"{host} {len(self.written[host])}"
        box = self.boxes[len(self.written[host]) % len(self.boxes)]
        box.sql(f"INSERT INTO notes VALUES ('{text}')", host)
        self.written[host].append(text)
        return box.get(host=host).json()["version"]

    def visit_all(self):
        return dict(zip(self.hosts, self.each(self.visit), strict=True))

    def each(self, work):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, self.hosts))

    def running(self):
        rows = self.box.call("GET", "/apps/app/releases")["items"]
        return {row["version"]: row["instances"] for row in rows if row["instances"]}

    def states(self):
        return {row["state"] for row in self.box.call("GET", "/apps/app/instances")["items"]}

    def wrong_rows(self):
        """The customers that lack a row, or have not had each migration just once."""
        found = defaultdict(list)
        for row in self.box.json("db", "query", "--all", "SELECT text FROM notes"):
            found[row["host"]].append(row["text"])
        wanted = {h: [*self.written[h], "v2", *["v3"] * (h in self.took)] for h in self.hosts}
        return [host for host in self.hosts if sorted(found[host]) != sorted(wanted[host])]

    def expect(self, what, found, wanted):
        if found != wanted:
            self.failures.append(f"{what}: expected {wanted}, and found {found}")


def soak(directory, options):
    box = Box(directory, "2s").start()
    try:
        customers = Customers([box], 200)
        return customers.run(), customers.failures + ["a traceback"] * ("Traceback" in box.log)
    finally:
        box.stop()
