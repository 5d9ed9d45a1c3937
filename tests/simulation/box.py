"""A simulated box: the real `step` and the real placement, with every effect played on values."""

from dataclasses import replace
from functools import partial
from itertools import count

from carlos.model.errors import CarlosError, Unavailable
from carlos.model.fleet import (
    LEASE,
    LEASE_MARGIN,
    BoxRecord,
    Owner,
    lost_box,
    may_be_taken,
    place,
    taken_over,
)
from carlos.model.instance import messages as m
from carlos.model.instance.machine import step
from carlos.model.instance.state import InstanceState, Ownership, Settings
from carlos.model.lifecycle import Ending
from carlos.model.sleep import Facts, Reason, verdict
from tests.simulation.disk import Disk
from tests.simulation.ledger import require

WINDOW = 20
LONGEST_SAVE_AT_A_STOP = 60
_SLOW_WORK = (m.Capture, m.Upload, m.Check, m.Fetch, m.Verify, m.Migrate, m.Launch, m.Append)


class Driver:
    """One instance on one box, for one life of that box."""

    def __init__(self, box, app, state):
        self.box, self.app, self.state, self.world = box, app, state, box.world
        self.disk, self.life = box.disks[app.id], box.life
        self.pending = set()  # work that has not been applied yet
        self.waiting = {}  # what to call with each reply
        self.open_ticks = {}  # the process of each, by ticket
        self.installed = {}
        self.last_active = 0

    @property
    def is_current(self):
        return self.life == self.box.life and self.box.drivers.get(self.app.id) is self

    def later(self, delay, action, *arguments):
        """In the box's own process: not while that is paused, and never once it has ended."""

        def run():
            if self.box.is_paused and self.is_current:
                self.box.backlog.append(run)
            elif self.is_current:
                action(*arguments)

        self.world.later(delay, run)

    def post(self, event):
        world, box = self.world, self.box
        world.trace.append((world.now, box.name, self.app.id, event))
        self.state, effects = step(self.state, event, m.Now(world.now, box.utc))
        for effect in effects:
            world.trace.append((world.now, box.name, self.app.id, [effect]))
            if isinstance(effect, m.Work):
                self._begin(effect)
            else:
                self._carry_out(effect)
        if self.state.is_safe and self.state.is_responsible and box.owns(self.app, self.state):
            self.app.ledger.check_safe(self.state, self.disk, self.app.status)
        if self.state.ownership is Ownership.GONE:
            del box.drivers[self.app.id]
            world.roster_changed()
        box.finish_if_idle()

    def ask(self, request, then=lambda reply: None):
        """`then` gets the reply. Returns the ticket."""
        self.waiting[ticket := next(self.world.tickets)] = then
        self.post(replace(request, ticket=ticket))
        return ticket

    def withdraw(self, ticket):
        self.waiting.pop(ticket, None)
        self.open_ticks.pop(ticket, None)
        self.post(m.Withdrawn(ticket))

    def write(self):
        """The app writes and answers. The edge passes an answer on only under the lease."""
        state, write = self.state, next(self.world.writes)
        if not (state.serving and self.box.holds_lease):
            return
        for other in self.world.boxes:
            rival = other.drivers.get(self.app.id)
            is_rival = rival and rival is not self and other.holds_lease and rival.state.serving
            require(not is_rival, "at most one box answers for an instance")
        self.app.ledger.check_served(state, self.disk.files)
        self.disk.write(write)
        self._stamp()
        generation = self.app.ledger.generation
        if state.is_logged:
            self.post(m.Wrote())
        if self.state.holds_responses:
            asked_at = self.world.now
            self.ask(
                m.Flush(), lambda reply: reply.error or self._answer(write, generation, asked_at)
            )
        else:
            self._answer(write, generation, self.world.now)

    def _answer(self, write, generation, asked_at):
        world = self.world
        if self.box.holds_lease and generation == self.app.ledger.generation:
            require(
                world.is_fleet or world.now - asked_at <= 2,
                "a response waits for at most two seconds",
            )
            self.app.ledger.note_write(write)
            world.note(self.box, f"{self.app.id} acknowledges write {write}")

    def _stamp(self):
        self.last_active = self.world.now
        self.later(WINDOW + 0.01, self._sweep)

    def _sweep(self):
        facts = Facts(
            len(self.waiting) + len(self.open_ticks), self.world.now - self.last_active, None
        )
        reason = verdict(facts._replace(hibernates=self.state.record.hibernate), WINDOW)
        if self.state.serving and reason is Reason.IDLE:
            self.post(m.Sleep(Ending.IDLE))
        elif self.state.serving and reason is Reason.IN_FLIGHT:
            self.later(5, self._sweep)

    def _carry_out(self, note):
        match note:
            case m.Reply(ticket):
                self.later(0, lambda: ticket in self.waiting and self.waiting.pop(ticket)(note))
            case m.Cancel(work) if work in self.pending:
                self.pending.remove(work)
                self.later(0.01, self.post, m.Cancelled(work))
            case m.SetAlarm(at) if at is not None:
                self.later(at - self.world.now + 1e-6, self._ring, at)
            case m.Cut():
                for ticket in self.open_ticks:
                    self.later(0, self.withdraw, ticket)
            case m.Serve():
                self.app.ledger.versions_served.add(self.state.last_served.version)
                self._stamp()
            case m.Slept(Ending.MOVED):
                is_rebalance = any(leave.only_if_asleep for leave in self.state.asked(m.Leave))
                require(not is_rebalance, "a rebalance stops no instance")

    def _ring(self, at):
        if self.state.alarm_at == at:
            self.post(m.Alarm())

    def _begin(self, work):
        """Work applies at one moment and reports at another."""
        random = self.world.random
        takes = random.expovariate(20)
        if isinstance(work, _SLOW_WORK):
            takes *= self.world.slowness if random.random() < 0.3 else 3
        if isinstance(work, m.Drain) and self.state.closed_by is Ending.MOVED:
            require(work.process not in self.open_ticks.values(), "a move cuts no tick")
        if isinstance(work, m.Migrate):
            self.disk.change(is_half_migrated=True)
        self.pending.add(work)
        if isinstance(work, m.Commit | m.Disown):
            self._send_to_catalog(work, self.state)
        else:
            self.world.later(takes, self._apply, work, self.state)

    def _apply(self, work, state):
        if work not in self.pending or not self.is_current:
            return None
        has_tick = isinstance(work, m.Drain) and work.process in self.open_ticks.values()
        if has_tick and self.box.holds_lease:
            return self.world.later(1, self._apply, work, state)
        self.pending.remove(work)
        try:
            result = m.Done(work, self._perform(work, state))
        except CarlosError as error:
            result = m.Failed(work, error)
        return self.later(self.world.random.expovariate(50), self.post, result)

    def _perform(self, work, state):
        app, world = self.app, self.world
        if (
            isinstance(work, m.Close | m.Purge | m.Check | m.Unstage | m.Open)
            and world.by_bad_luck()
        ):
            raise CarlosError("Input/output error")
        match work:
            case m.Suspend() | m.Resume() if world.by_bad_luck():
                raise CarlosError("one of its processes has ended")
            case (
                m.Admit()
                | m.Prepare()
                | m.Drain()
                | m.Terminate()
                | m.Suspend()
                | m.Resume()
                | m.Launch(is_bare=True)
            ):
                return None
            case m.Migrate(spec) | m.Launch(_, spec):
                flaw = "bad migration" if isinstance(work, m.Migrate) else "bad start"
                if flaw in spec.version:
                    raise CarlosError(f"version {spec.version} exited with status 1")
                return 400 if "refuses" in spec.version else 200
            case m.Purge():
                app.is_purged = True
                return self.disk.wipe()
        # A capture that was under way at a crash has taken the mark off the disk since the check.
        is_unreadable = self.disk.is_unreadable or (state.finding and state.finding.unreadable)
        was_harmed = is_unreadable or app.store.is_harmed
        result = self.disk.perform(work, state, self.box.utc)
        if isinstance(work, m.Fetch) and was_harmed:
            app.ledger.excuse = "a damaged file or piece"
        elif isinstance(work, m.Install):
            self.installed[work.request.ticket] = app.ledger.note_installed(self.disk.files.writes)
        elif isinstance(work, m.Capture) and result and result.is_new:
            app.ledger.check_snapshot(self.disk.outbox[result.snapshot])
        return result

    def _send_to_catalog(self, work, state):
        """A commit may apply and not be answered, and may apply long after it was given up."""
        world, random, revision = self.world, self.world.random, self.app.status_revision
        is_lost = not self.box.reaches_catalog or world.by_bad_luck()
        if self.life != self.box.life or self.box.is_fenced:
            failure = m.Failed(work, Unavailable("this box has lost its lease"))
            return self.later(0.01, self.post, failure)
        if not is_lost:
            return world.later(random.expovariate(30), self._answer_commit, work, state)
        if self.box.reaches_catalog and random.random() < 0.7:
            world.later(random.choice([0.01, 3, 20]), self._commit, work, state, revision)
        if isinstance(work, m.Disown):  # its outcome must be known, so it is repeated
            return self.later(3, self._send_to_catalog, work, state)
        return self.later(2, self.post, m.Failed(work, Unavailable("cannot reach etcd")))

    def _answer_commit(self, work, state):
        if self.life == self.box.life:
            applied = self._commit(work, state, self.app.status_revision)
            error = Unavailable("this box has lost its lease")
            result = m.Failed(work, error) if applied is None else m.Done(work, applied)
            if applied is None:
                self.later(0, self.box.fence)
            self.later(self.world.random.choice([0.005] * 9 + [2]), self.post, result)

    def _commit(self, work, state, status_revision):
        app, world = self.app, self.world
        if world.is_fleet and world.present.get(self.box.name) != self.life:
            return None
        if app.owner_revision != state.revision and world.commits_are_conditional:
            return False
        if isinstance(work, m.Disown):
            app.set_owner(app.owner.but(released=True))
            world.roster_changed()
        elif app.status_revision == status_revision or not world.commits_are_conditional:
            app.set_status(work.status)
            app.last_good = work.last_good
        return True


class Box:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.skew = world.random.uniform(-1.5, 1.5)
        self.lives = count(1)
        self.life = self.joined_at = self.after_stop = None
        self.drivers, self.backlog = {}, []
        self.is_paused = self.is_cut_off = self.is_fenced = self.holds_lease = False
        self.fault = None  # that can explain why another box takes its instances
        self.replace_disk()

    @property
    def utc(self):
        return self.world.utc + self.skew

    @property
    def reaches_catalog(self):
        return not (self.is_cut_off or self.world.is_catalog_down)

    @property
    def is_serving(self):
        return bool(self.life) and not (self.is_paused or self.is_fenced or self.after_stop)

    def owns(self, app, state):
        return app.owner_revision == state.revision

    def replace_disk(self):
        self.disk = f"{self.name}-{next(self.lives)}"
        self.disks = {app.id: Disk(app.store) for app in self.world.apps}

    def start(self):
        world = self.world
        if self.life:
            return None
        if not self.reaches_catalog:
            return world.later(1, self.start)
        world.note(self, "starts")
        self.life, self.joined_at, self.fault = next(self.lives), world.now, None
        self.holds_lease, self.is_fenced = True, False
        world.present[self.name] = self.life
        world.members[self.name] = BoxRecord(
            name=self.name, disk=self.disk, address="", window=WINDOW, capacity=10, version=""
        )
        for app in world.apps:
            if not app.is_purged and (not world.is_fleet or world.owner_of(app) is self):
                driver = self._adopt(app, awaits_survey=True)
                size = None if app.status.log_is_ahead else driver.disk.survey(app.status)
                driver.later(world.random.choice([0.05, 5]), driver.post, m.Surveyed(size))
        return world.roster_changed()

    def _adopt(self, app, *, awaits_survey=False):
        settings = Settings(
            30, self.world.keeps_log, self.world.is_store_remote, self.world.is_fleet
        )
        state = InstanceState(
            settings, app.spec.instance, app.status, app.last_good, app.owner_revision
        )
        state.awaits_survey = awaits_survey
        state.ownership = Ownership.KEPT if app.is_kept else Ownership.OWNED
        driver = self.drivers[app.id] = Driver(self, app, state)
        driver.later(0.01, app.reconcile, driver)
        return driver

    def die(self):
        self.life, self.drivers, self.backlog, self.after_stop = None, {}, [], None
        self.holds_lease = self.is_paused = False

    def lose_touch(self, seconds):
        """It cannot renew its lease for so long."""
        world, life = self.world, self.life
        if life and world.is_fleet and seconds > LEASE - LEASE_MARGIN:
            world.later(LEASE - LEASE_MARGIN, self._run_out, life)
            renewable_from = seconds if world.is_catalog_down else 0
            world.later(renewable_from + LEASE, world.expire, self, life)

    def _run_out(self, life):
        if self.life == life:
            self.holds_lease = False
            self.backlog.append(self.fence) if self.is_paused else self.fence()

    def resume(self):
        self.is_paused, backlog, self.backlog = False, self.backlog, []
        for action in backlog:
            self.world.later(0, action)

    def fence(self):
        if self.life and not (self.is_fenced or (self.holds_lease and self._is_present())):
            self.world.note(self, "has lost its lease")
            self.is_fenced, self.holds_lease = True, False
            self._wind_down(m.Fenced(), self._rejoin)

    def _is_present(self):
        return self.world.present.get(self.name) == self.life

    def _rejoin(self):
        self.die()
        self.world.later(0.5, self.start)

    def stop(self, then):
        self._wind_down(m.ShutDown(), partial(self._note_stop, then))

    def _wind_down(self, event, then):
        self.after_stop, life = None, self.life
        for driver in list(self.drivers.values()):
            for ticket in [one.ticket for one in driver.state.asked(m.Leave)]:
                driver.withdraw(ticket)
            if driver.is_current:
                driver.post(event)
        self.after_stop = then
        self.world.later(30 + LONGEST_SAVE_AT_A_STOP, self._give_up, life)
        self.finish_if_idle()

    def _give_up(self, life):
        if self.life == life and self.after_stop:
            self.after_stop()

    def finish_if_idle(self):
        if self.after_stop and all(one.state.has_finished for one in self.drivers.values()):
            self.world.later(0, self._give_up, self.life)

    def _note_stop(self, then):
        world, life = self.world, self.life
        states = {id: driver.state for id, driver in self.drivers.items()}
        unsaved = frozenset(id for id, s in states.items() if s.is_responsible and not s.is_safe)
        world.note(self, f"has stopped, with {sorted(unsaved)} unsaved")
        if self.reaches_catalog and self._is_present():
            world.members[self.name] = world.members[self.name].but(stopped=True, unsaved=unsaved)
            world.expire(self, life)
        else:
            self.fault = "a stop that etcd did not hear of"
            world.later(LEASE, world.expire, self, life)
        self.die()
        then()

    def claim(self):
        """Take this box's part of the instances that have no owner."""
        world = self.world
        if not (self.is_serving and self.reaches_catalog and self._is_present()):
            return
        spares_lost = world.now < self.joined_at + LEASE
        orphans = {
            app.id: app
            for app in world.apps
            if not (app.is_purged or app.is_kept or world.owner_of(app))
            and may_be_taken(app.id, app.owner, world.members, spares_lost=spares_lost)
        }
        takers = [world.members[name] for name in world.present]
        shares = {box.name: len(box.drivers) for box in world.boxes}
        for id, name in place(orphans, takers, shares):
            is_stuck = (
                world.now - world.roster_changed_at > 3 and not world.members[self.name].draining
            )
            if (name == self.name or is_stuck) and id not in self.drivers:
                self._take(orphans[id])

    def _take(self, app):
        world, former = self.world, app.owner
        self.disks[app.id].wipe()
        if former:
            lost = lost_box(former, world.members)
            app.set_status(taken_over(app.status, self.utc, lost))
            if lost:
                old = world.box_named(lost)
                app.ledger.excuse = (
                    old.fault or (old.disk != former.disk and "a lost disk") or app.ledger.excuse
                )
        app.set_owner(Owner(box=self.name, disk=self.disk, epoch=former.epoch + 1 if former else 1))
        world.note(self, f"claims {app.id} in epoch {app.status.epoch}")
        self._adopt(app)
