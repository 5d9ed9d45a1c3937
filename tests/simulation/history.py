"""One history: a seed decides the work, the faults and every delay."""

import heapq
import random
from dataclasses import fields, is_dataclass
from itertools import count

from carlos.model.errors import NoGoodCopy
from carlos.model.fleet import LEASE
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy
from carlos.model.lifecycle import DEBUG, TICK, VISITOR
from carlos.model.records import App as AppRecord
from carlos.model.records import DataStatus, InstanceRecord, LastGood, Plan, Release
from carlos.model.run_spec import RunSpec
from carlos.model.snapshots import Contents, Occasion
from tests.simulation.box import Box
from tests.simulation.disk import Files, Store
from tests.simulation.ledger import Ledger, Violation, require

MIDNIGHT = 1_900_000_000
ACTIONS = 25
SETTLES_WITHIN = 900
KINDS_OF_RELEASE = [
    "",
    "",
    "hold",
    "migration",
    "migration",
    "bad start",
    "bad migration",
    "refuses",
    "static",
]


class App:
    """One instance as the catalog, the store and the ledger have it."""

    def __init__(self, world, id):
        self.world, self.id = world, id
        self.store, self.ledger = Store(has_older_box=world.has_older_box), Ledger()
        self.status, self.last_good, self.owner = DataStatus(), LastGood(), None
        self.status_revision = self.owner_revision = 0
        self.deletion, self.is_kept, self.is_purged = None, False, False
        record = InstanceRecord(
            id=id, created_at=0, app_id=id, host=id, sealed_admin_token="", sealed_instance_key=""
        )
        sleep = "suspend" if world.seed % 3 == 2 else "stop"
        app = AppRecord(id=id, created_at=0, account_id="", name=id, sleep=sleep)
        self.spec = RunSpec(app, record, None)
        self.spec = self.change_to("")(self.spec)

    def change_to(self, kind):
        version = f"v{next(self.world.versions)} {kind}".strip()
        procfile = {"web": "", "release": "migrate"} if "migration" in kind else None
        release = Release(
            id=version,
            created_at=0,
            app_id=self.id,
            version=version,
            sha256="",
            size=0,
            procfile={} if kind == "static" else procfile,
            plan=Plan(static={"/": "public"} if kind == "static" else {}),
        )
        app = self.spec.app.but(release_id=version, swap="hold" if kind == "hold" else "overlap")
        return lambda spec: RunSpec(app, spec.instance, release)

    def set_status(self, status):
        require(status.epoch >= self.status.epoch, "epochs never fall")
        self.status, self.status_revision = status, next(self.world.revisions)

    def set_owner(self, owner):
        self.owner, self.owner_revision = owner, next(self.world.revisions)

    def declare(self, spec=None):
        self.spec = spec or self.spec
        for box in self.world.boxes:
            if driver := box.drivers.get(self.id):
                driver.later(0.02, self.reconcile, driver)

    def reconcile(self, driver):
        if self.deletion:
            driver.ask(
                m.Delete(self.deletion == "purge"), lambda reply: self._deleted(driver, reply)
            )
        elif not self.is_kept:
            driver.post(m.Declared(self.spec))

    def _deleted(self, driver, reply):
        if reply.error:
            driver.later(5, self.reconcile, driver)  # the member tries again
        elif self.deletion == "keep" and driver.box.owns(self, driver.state):
            self.deletion, self.is_kept, self.last_good = None, True, LastGood()


class History:
    commits_are_conditional = True

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.now, self.trace, self._queue = 0.0, [], []
        self._order, self.tickets, self.writes = count(), count(1), count(1)
        self.versions, self.revisions = count(1), count(1)
        choose = self.random.choice
        names = "abc"[: choose([1, 2, 2, 3])]
        self.is_fleet = len(names) > 1
        self.keeps_log = self.random.random() < 0.8
        self.has_older_box = self.is_fleet and seed % 4 == 0
        self.is_store_remote = self.is_fleet or self.random.random() < 0.5
        self.slowness, self.bad_luck = choose([5, 100, 1000]), choose([0, 0.03, 0.15])
        self.members, self.present, self.is_catalog_down = {}, {}, False
        self.roster_changed_at = 0
        self.apps = [App(self, id) for id in "xy"[: choose([1, 1, 2])]]
        self.boxes = [Box(self, name) for name in names]
        # Each history leaves some actions out, so that the rest meet each other more often.
        self._actions = (
            [self.visit] * 6
            + [self.tick]
            + [action for action in self._optional_actions() if self.random.random() < 0.4]
        )

    def _optional_actions(self):
        work = [self.deploy, self.deploy, self.promote, self.replace_data, self.replace_data]
        work += [self.back_up, self.drill, self.evict, self.delete, self.stop_box]
        work += [self.wake_when_due, self.switch_always_on, self.switch_confirming]
        faults = [self.kill_app, self.kill_box, self.fill_disk, self.take_store_down]
        faults += [self.damage_file, self.damage_piece, self.lose_piece, self.damage_entry]
        faults += [self.lose_last_entry]
        in_a_fleet = [self.drain, self.drain, self.rebalance, self.rebalance, self.pause_box]
        in_a_fleet += [self.cut_box_off, self.take_catalog_down, self.lose_disk]
        return work + faults + in_a_fleet * self.is_fleet

    @property
    def utc(self):
        return MIDNIGHT + self.now

    def later(self, delay, action, *arguments):
        heapq.heappush(self._queue, (self.now + delay, next(self._order), action, arguments))

    def note(self, box, text):
        self.trace.append((self.now, box.name if box else "-", "", text))

    def by_bad_luck(self):
        return self.random.random() < self.bad_luck

    def run(self):
        """Raises Violation, with the seed and the end of the trace."""
        try:
            for box in self.boxes:
                box.start()
            for _ in range(ACTIONS):
                self._advance(self.random.choice([0.01, 0.05, 0.3, 0.3, 1, 3, 10, 25, 40]))
                action, app = self.random.choice(self._actions), self.random.choice(self.apps)
                holders = [box for box in self.boxes if app.id in box.drivers and box.is_serving]
                if holders:
                    self.note(box := self.random.choice(holders), f"{action.__name__} {app.id}")
                    action(box.drivers[app.id])
            self._settle()
        except Exception as error:
            raise Violation(f"seed {self.seed}: {error!r}\n{self.told()}") from error

    def told(self, lines=150):
        return "\n".join(
            f"{at:9.3f} {box} {app} {_in_words(what)}" for at, box, app, what in self.trace[-lines:]
        )

    def _advance(self, seconds):
        until, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(queue)
            action(*arguments)
        self.now = until

    def _settle(self):
        """Once the faults stop, every request has its reply and every sleeper becomes safe."""
        self.bad_luck, self.slowness = 0, 5
        self.note(None, "the faults stop")
        self._advance(SETTLES_WITHIN / 2)
        for app in self.apps:
            app.is_kept = False
            if app.spec.is_static:  # only a wake restores a damaged copy
                app.spec = app.change_to("")(app.spec)
            app.declare(
                RunSpec(app.spec.app, app.spec.instance.but(hibernate=True), app.spec.release)
            )
        for name, member in self.members.items():
            self.members[name] = member.but(draining=False)
        self.roster_changed()
        self._advance(2 * LEASE)
        for box in self.boxes:
            for driver in list(box.drivers.values()):
                self.visit(driver)
        self._advance(SETTLES_WITHIN / 2)
        for app in self.apps:
            drivers = [box.drivers[app.id] for box in self.boxes if app.id in box.drivers]
            require(
                len(drivers) == (app.deletion != "purge"), f"{app.id} has one owner, or is purged"
            )
            for driver in drivers:
                state = driver.state
                require(not (driver.waiting or state.requests), "every request has its reply")
                is_hopeless = state.job_retry and isinstance(state.job_retry.error, NoGoodCopy)
                is_saved = state.is_safe if state.is_down else state.stored == state.local
                require(state.is_asleep and (is_saved or is_hopeless), "every sleeper becomes safe")

    # The fleet's catalog.

    def box_named(self, name):
        return next(box for box in self.boxes if box.name == name)

    def owner_of(self, app):
        owner = app.owner
        is_held = owner and not owner.released and owner.box in self.present
        return (
            self.box_named(owner.box)
            if is_held and self.members[owner.box].disk == owner.disk
            else None
        )

    def expire(self, box, life):
        if self.present.get(box.name) == life:
            self.note(box, "leaves the fleet")
            del self.present[box.name]
            self.roster_changed()

    def roster_changed(self):
        self.roster_changed_at = self.now
        for box in self.boxes if self.is_fleet else ():
            for delay in (0.05, 4, LEASE + 1):
                self.later(delay + self.random.random() / 10, box.claim)

    # Work. Each action gets an instance on a box that has it.

    def visit(self, driver):
        if driver.state.serving and not driver.state.closed_by:
            driver.write()
        elif driver.state.declared:
            driver.ask(m.Enter(VISITOR, "/"), lambda reply: reply.error or driver.write())

    def tick(self, driver):
        def begin(reply):
            if not reply.error:
                driver.open_ticks[reply.ticket] = reply.result
                driver.write()
                driver.later(self.random.choice([0.1, 5, 50]), driver.withdraw, reply.ticket)

        if driver.state.declared:
            has_failed = driver.state.failure and not driver.state.serving
            driver.ask(m.Enter(DEBUG if has_failed else TICK, "job"), begin)

    def wake_when_due(self, driver):
        driver.post(m.Wake("now"))

    def switch_always_on(self, driver):
        spec = driver.app.spec
        record = spec.instance.but(hibernate=not spec.instance.hibernate)
        driver.app.declare(RunSpec(spec.app, record, spec.release))

    def switch_confirming(self, driver):
        spec, choose = driver.app.spec, self.random.choice
        app = spec.app.but(
            confirm_writes=choose([True, False]), replicate=choose([True, True, False])
        )
        driver.app.declare(RunSpec(app, spec.instance, spec.release))

    def promote(self, driver):
        app = driver.app
        app.declare(app.change_to(self.random.choice(KINDS_OF_RELEASE))(app.spec))

    def deploy(self, driver):
        app = driver.app
        change = app.change_to(self.random.choice(KINDS_OF_RELEASE))

        def promote(reply):
            if not reply.error:
                app.declare(change(app.spec))
                driver.later(0.05, driver.withdraw, ticket)
                driver.later(0.06, driver.ask, m.Confirm("deploy"))

        if driver.state.declared:
            ticket = driver.ask(m.Try(change, "deploy"), promote)
            self._perhaps_hang_up(driver, ticket)

    def replace_data(self, driver):
        """An import of new data, or a restore of some snapshot."""
        saved = self.random.choice([None, *[None, *driver.app.store.snapshots.values()][-3:]])
        files = saved.files if saved else Files(frozenset({next(self.writes)}))

        def acknowledge(reply):
            if not reply.error:
                driver.app.ledger.note_replaced(driver.installed[reply.ticket])

        def ask():
            request = m.Replace(files, Contents((), True), {}, is_import=not saved)
            self._perhaps_hang_up(driver, driver.ask(request, acknowledge))

        driver.later(self.random.choice([0.1, 0.5, 3]), ask)  # it checks the file first

    def _perhaps_hang_up(self, driver, ticket):
        if self.random.random() < 0.15:
            driver.later(self.random.choice([0.1, 0.5, 3]), driver.withdraw, ticket)

    def back_up(self, driver):
        def check(reply):
            stored = driver.app.store.snapshots
            require(reply.result in (None, *stored), "a backup that is reported is in the store")

        self._perhaps_hang_up(driver, driver.ask(m.Save(Occasion.BACKUP), check))

    def drill(self, driver):
        def finish(reading):
            driver.withdraw(reading.ticket)
            driver.ask(m.Audit(None, is_restorable=True), lambda _: driver.ask(m.Examine(), report))

        def report(_):
            if self.random.random() < 0.3:
                driver.ask(m.Save(Occasion.REPAIR))
            driver.ask(m.Amend({"drill_due": self.utc}), lambda _: driver.post(m.ThinningDue()))

        driver.ask(
            m.Read(), lambda reply: driver.later(self.random.choice([0.2, 4]), finish, reply)
        )

    def evict(self, driver):
        def evict(reply):
            if reply.result:
                driver.ask(m.Evict(reply.result))

        if driver.state.is_safe:
            driver.ask(m.Save(None, reads_back=True), evict)

    def delete(self, driver):
        app = driver.app
        if app.is_kept and self.random.random() < 0.8:
            app.is_kept = False
        elif not app.deletion:
            app.deletion = "purge" if app.is_kept or self.random.random() < 0.2 else "keep"
            app.is_kept = False
        app.declare()

    def drain(self, driver):
        box = driver.box
        if any(name != box.name and not self.members[name].draining for name in self.present):
            self.members[box.name] = self.members[box.name].but(draining=True)
            self._hand_over(driver, only_if_asleep=False, attempts=5)

    def rebalance(self, driver):
        if driver.state.is_down and driver.state.is_safe:
            self._hand_over(driver, only_if_asleep=True, attempts=1)

    def _hand_over(self, driver, *, only_if_asleep, attempts):
        def proceed(reply, request=None):
            if reply.error and attempts > 1 and driver.box.is_serving:
                again = lambda: self._hand_over(driver, only_if_asleep=False, attempts=attempts - 1)  # noqa: E731
                driver.later(2, again)
            elif request and not reply.error and not driver.state.asked(m.Leave):
                driver.ask(request, proceed)

        saving = m.Save(Occasion.PARK, reads_back=True)
        driver.ask(saving, lambda reply: proceed(reply, m.Leave(only_if_asleep)))

    def stop_box(self, driver):
        box, pause = driver.box, self.random.choice([1, 40])
        box.stop(lambda: self.later(pause, box.start))

    # Faults. Each ends by itself.

    def kill_app(self, driver):
        if serving := driver.state.serving or driver.state.suspended:
            if driver.disk.files.writes and self.random.random() < 0.3:
                driver.disk.wreck()
            driver.post(m.Exited(serving.id, "was killed", ""))

    def kill_box(self, driver):
        box = driver.box
        self.later(LEASE, self.expire, box, box.life)
        box.die()
        box.fault = "a killed box"
        self.later(self.random.choice([1, 5, 40]), box.start)

    def lose_disk(self, driver):
        box = driver.box
        if not self.members[box.name].unsaved:
            self.kill_box(driver)
            box.replace_disk()

    def pause_box(self, driver):
        box, seconds = driver.box, self.random.choice([2, 13, 30])
        box.is_paused, box.fault = True, "a paused box"
        box.lose_touch(seconds)
        self.later(seconds, box.resume)

    def cut_box_off(self, driver):
        box, seconds = driver.box, self.random.choice([2, 13, 30])
        if box.reaches_catalog:
            box.is_cut_off, box.fault = True, "a box that was cut off"
            box.lose_touch(seconds)
            self.later(seconds, setattr, box, "is_cut_off", False)
            self.later(seconds, self.roster_changed)

    def take_catalog_down(self, driver):
        if not self.is_catalog_down:
            self.is_catalog_down, seconds = True, self.random.choice([2, 13, 30])
            for box in self.boxes:
                box.lose_touch(seconds)
            self.later(seconds, setattr, self, "is_catalog_down", False)
            self.later(seconds, self.roster_changed)

    def fill_disk(self, driver):
        driver.disk.is_full = True
        self.later(self.random.choice([1, 30]), setattr, driver.disk, "is_full", False)

    def take_store_down(self, driver):
        seconds = self.random.choice([1, 20, 100])
        for app in self.apps:
            app.store.is_down = True
            self.later(seconds, setattr, app.store, "is_down", False)

    def damage_file(self, driver):
        """By the app itself, or behind its back while it sleeps."""
        state, disk = driver.state, driver.disk
        if state.serving and disk.files.writes:
            disk.change(is_damaged=True)
        elif state.is_idle and state.copy is Copy.SOUND and disk.files.writes:
            disk.wreck()

    def damage_piece(self, driver):
        if pieces := driver.app.store.pieces:
            pieces[self.random.choice(sorted(pieces))] = False
            driver.app.store.is_harmed = True

    def damage_entry(self, driver):
        store = driver.app.store
        if store.log:
            store.log[max(store.log)], store.is_harmed = (None, None), True

    def lose_last_entry(self, driver):
        """Only once the catalog has heard of it. Before that, nothing could tell."""
        store = driver.app.store
        if store.log and max(store.log)[1] <= driver.app.status.last_entry:
            del store.log[max(store.log)]
            store.is_harmed = True

    def lose_piece(self, driver):
        if pieces := driver.app.store.pieces:
            del pieces[self.random.choice(sorted(pieces))]
            driver.app.store.is_harmed = True


def _in_words(what):
    if isinstance(what, list) and what:
        return f"  -> {_in_words(what[0])}"
    if isinstance(what, m.Done | m.Failed | m.Cancelled):
        outcome = "".join(f": {_in_words(part)}" for part in what[1:] if part is not None)
        return f"{type(what.work).__name__} {type(what).__name__.lower()}{outcome}"
    if isinstance(what, RunSpec):
        return what.version
    if isinstance(what, DataStatus):
        return f"epoch {what.epoch}, number {what.number}{', dropped' * what.dropped}"
    if isinstance(what, LastGood):
        return f"{what.release and what.release.version}{', set back' * bool(what.setback)}"
    if isinstance(what, m.Work | m.Note | m.Event | m.Finding | m.Captured | m.Installed):
        values = {
            f.name: getattr(what, f.name) for f in (fields(what) if is_dataclass(what) else ())
        }
        shown = (f"{name}={_in_words(v)}" for name, v in values.items() if v and not callable(v))
        return f"{type(what).__name__}({', '.join(shown)})"
    return str(what)[:120]
