"""The machine's work on data, done on values: a copy is a set of write ids.

tests/contract runs the same cases against this and against real files.
"""

from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from carlos.model.errors import CarlosError, Damaged, NoGoodCopy, StoreDown, Unavailable
from carlos.model.instance import messages as m
from carlos.model.records import Notice
from carlos.model.snapshots import DAMAGED, ROUTINE, Contents, Snapshot, retained

_stamps = count(1)


class Files(NamedTuple):
    writes: frozenset = frozenset()
    migrated: tuple = ()
    is_half_migrated: bool = False
    is_damaged: bool = False  # by the app itself


class Saved(NamedTuple):
    files: Files
    version: str | None
    needs: frozenset  # the pieces in the store that it builds on
    brings: frozenset
    is_at_rest: bool = False
    moment: int = 0


@dataclass
class Store:
    """One instance's part of the store. Each write is a piece of its own."""

    snapshots: dict = field(default_factory=dict)
    pieces: dict = field(default_factory=dict)  # whether each is sound, by epoch and write
    log: dict = field(default_factory=dict)  # each entry's files and base, by epoch and moment
    is_down: bool = False
    is_harmed: bool = False
    has_older_box: bool = False  # whoever takes over ignores the log

    def require_up(self):
        if self.is_down:
            raise StoreDown("cannot reach the store")

    def verifies(self, saved, local=frozenset()):
        return all(piece in local or self.pieces.get(piece) for piece in saved.needs)

    def valid(self, status):
        """Newest first, without what a lost box uploaded late."""
        self.require_up()
        return [
            one
            for one in sorted(self.snapshots, reverse=True)
            if not any(one.epoch <= epoch and one.number > last for epoch, last in status.cutoffs)
        ]

    def moments(self, status):
        """The epoch and moment of each entry, without what a lost box appended late."""
        cutoffs = dict(status.log_cutoffs)
        return [at for at in self.log if at[1] <= cutoffs.get(at[0], at[1])]


class Plan(NamedTuple):
    files: Files | None  # None: it is in place already
    version: str | None
    installed: m.Installed


class Disk:
    """One instance's directory on one box."""

    def __init__(self, store):
        self.store = store
        self.is_full = False
        self.wipe()

    def wipe(self):
        self.files, self.stamp = Files(), "0"
        self.epoch = self.version = self.parked = self.basis = self.staged = self.undo = None
        self.outbox, self.chain = {}, None
        self.was_awake = self.is_unreadable = self.knows_damage = False

    def change(self, **changes):
        self.files, self.stamp = self.files._replace(**changes), str(next(_stamps))

    def write(self, write):
        self.change(writes=self.files.writes | {write})

    def wreck(self):
        self.change()
        self.is_unreadable = True

    @property
    def contents(self):
        return Contents((), bool(self.files.writes))

    def survey(self, status):
        if self.was_awake or self.staged or self.undo or self.outbox:
            return None
        if status.dropped:
            return None if self.files.writes else 0
        if status.stored:
            return len(self.files.writes) if self._is_all_in(status.stored) and self.basis else None
        return None if self.files.writes else 0

    def perform(self, work, state, utc):
        if self.is_full and isinstance(work, m.Capture | m.Fetch | m.Install | m.KeepMigration):
            raise CarlosError("No space left on device")
        return getattr(self, f"_{type(work).__name__.lower()}")(work, state, utc)

    def _is_all_in(self, name):
        return self.parked == (self.stamp, name)

    def _check(self, work, state, utc):
        if self.undo:
            self.staged, self.undo = self.undo, None
        if self.staged:
            return self._finish_installation()
        status, writes = state.status, self.files.writes
        finding = m.Finding(self.stamp, len(writes), bool(writes), max(self.outbox, default=None))
        if status.dropped and not writes:
            return replace(finding, is_absent=True)
        if not (writes or status.holds_data):
            self.epoch = max(self.epoch or 0, status.epoch)
        elif (not writes and not self.epoch) or (self.epoch or 0) < status.epoch:
            return replace(finding, fault="the data directory is missing or old")
        elif self.stamp not in (state.sealed, self.parked and self.parked[0]):
            slept = state.sealed is not None or bool(self.parked and not self.was_awake)
            if self.is_unreadable and not self.knows_damage:
                unreadable = () if slept else ("app.db",)
                return replace(finding, fault="app.db is damaged", unreadable=unreadable)
            finding = replace(finding, was_changed=slept)
        is_parked = self.parked and self.parked[0] == self.stamp and (self.outbox or self.basis)
        self.was_awake &= not (is_parked or not (writes or status.holds_data))
        saved_as = self.parked[1] if is_parked else None
        return replace(
            finding, saved_as=saved_as, migrated=self.files.migrated, version=self.version
        )

    def _fetch(self, work, state, utc):
        try:
            snapshot, saved, is_newest = self._latest_moment(state)
        except StoreDown as error:
            raise Unavailable(error.message) from None
        if state.fault or not is_newest or saved.moment < state.status.last_entry:
            notice = Notice(at=utc, text=f"the data went back to {snapshot}")
            return self._install_anew(saved.files, saved.version, state, notice)
        installed = m.Installed(
            state.status.epoch, Contents((), bool(saved.files.writes)), fetched=snapshot
        )
        self.staged = Plan(saved.files, saved.version, installed)
        self._finish_installation()
        if snapshot and snapshot == state.stored_snapshot and saved.is_at_rest:
            self.basis, self.parked = (snapshot, saved), (self.stamp, snapshot.name)
        return installed

    def _latest_moment(self, state):
        """Its snapshot, if it is one, its content, and whether nothing later was passed over."""
        store, must_be_sound = self.store, bool(state.finding and state.finding.unreadable)
        usable = (
            (snapshot, saved)
            for snapshot, saved in self._those_that_verify(state.status)
            if not (must_be_sound and snapshot.is_damaged)
        )
        snapshot, saved = next(usable, (None, None))
        is_newest = not state.status.stored or (snapshot and snapshot.number >= state.status.number)
        if state.replicates:
            store.require_up()
        moments = store.moments(state.status)
        later = [at for at in moments if not saved or at > (snapshot.epoch, saved.moment)]
        for place, at in enumerate(sorted(later, reverse=True)):
            entry, base = store.log[at]
            if entry and (
                not base or (base in store.snapshots and store.verifies(store.snapshots[base]))
            ):
                stored = store.snapshots.get(state.stored_snapshot)
                is_after = not stored or at > (state.stored_snapshot.epoch, stored.moment)
                entry = entry._replace(moment=at[1])
                return None, entry, not place and (is_newest or is_after)
        if not saved:
            raise NoGoodCopy("no snapshot verifies")
        return snapshot, saved, is_newest and not later

    def _append(self, work, state, utc):
        """An entry here holds all the files, but is of use only while its base verifies."""
        if (
            self.chain is None
            or work.begins_chain
            or (not self.chain[2] and self.chain[0] != work.base)
        ):
            base = work.base if work.base in self.store.snapshots else None
            self.chain = base, self.store.snapshots[base].files if base else Files(), 0
        base, logged, entries = self.chain
        if has_entry := work.is_forced or logged != self.files:
            self.store.require_up()
            entry = Saved(self.files, state.version or self.version, frozenset(), frozenset())
            self.store.log[state.status.epoch, work.moment] = entry, base
            self.chain = base, self.files, entries + 1
        return m.Appended(
            has_entry, bool(self.files.writes), entries > 5, has_entry and self.store.has_older_box
        )

    def _those_that_verify(self, status):
        """Newest first."""
        for snapshot, saved in sorted(self.outbox.items(), reverse=True):
            if not saved.needs <= saved.brings:
                self.store.require_up()
            if self.store.verifies(saved, saved.brings):
                yield snapshot, saved
        for snapshot in self.store.valid(status):
            if self.store.verifies(saved := self.store.snapshots[snapshot]):
                yield snapshot, saved

    def _install(self, work, state, utc):
        notice = state.fault and Notice(at=utc, text=f"the data was replaced after {state.fault}")
        return self._install_anew(work.request.built, None, state, notice)

    def _install_anew(self, files, version, state, notice):
        epoch = max(state.status.epoch, self.epoch or 0) + 1
        set_aside, contents = (
            "set-aside" if self.files.writes else None,
            Contents((), bool(files.writes)),
        )
        self.staged = Plan(
            files, version, m.Installed(epoch, contents, notice, set_aside=set_aside)
        )
        return self._finish_installation()

    def _finish_installation(self):
        files, version, installed = self.staged
        if files is not None:
            self.change(**files._asdict())
            self.is_unreadable, self.knows_damage = False, files.is_damaged
        self.staged = Plan(None, version, replace(installed, fetched=None))
        self.epoch, self.version, self.parked, self.was_awake = (
            installed.epoch,
            version,
            None,
            False,
        )
        return installed

    def _unstage(self, work, state, utc):
        self.staged = None
        return self.stamp

    def _open(self, work, state, utc):
        if state.is_migrating:
            self.undo = Plan(self.files, self.version, m.Installed(self.epoch, self.contents))
        self.was_awake, self.chain = True, None

    def _keepmigration(self, work, state, utc):
        done = self.files.migrated
        owed = tuple(release.id for release in work.spec.migrations_after(done))
        self.change(migrated=done + owed, is_half_migrated=False)
        self.undo = None
        return self.files.migrated

    def _close(self, work, state, utc):
        return m.Sealed(self.stamp, self.contents) if state.may_seal else None

    def _capture(self, work, state, utc):
        status, files = state.status, self.files
        if not (status.holds_data or status.stored or files.writes or self.outbox):
            return None
        if work.at_rest not in (None, self.stamp):
            raise CarlosError("the files changed while they were being saved")
        if self.is_unreadable:  # it is saved as it is, and from then on counts as the app's doing
            files = self.files = files._replace(is_damaged=True)
        self.is_unreadable, self.knows_damage = False, files.is_damaged
        if work.is_afresh:
            self.basis = None
        stored, version = state.stored_snapshot, state.version or self.version
        is_basis = self.basis and self.basis[0] == stored and stored.epoch == self.epoch
        basis = self.basis[1] if is_basis else None
        latest, previous = max(self.outbox.items(), default=(stored, basis))
        is_same = previous and latest.epoch == self.epoch and previous[:2] == (files, version)
        is_same = is_same and (previous.is_at_rest or not work.at_rest)
        if is_new := not (
            is_same and work.occasion in ROUTINE and not (work.is_afresh or work.is_forced)
        ):
            occasion = work.occasion + DAMAGED * files.is_damaged
            latest = Snapshot(
                self.epoch, work.number, work.moment // 1000, occasion, 0, f"{next(_stamps):032x}"
            )
            needs = frozenset((self.epoch, write) for write in files.writes)
            self.outbox[latest] = Saved(
                files,
                version,
                needs,
                needs - basis.needs if basis else needs,
                bool(work.at_rest),
                work.moment,
            )
        self.version, self.parked = version, work.at_rest and (work.at_rest, latest.name)
        self.was_awake &= not work.at_rest
        return m.Captured(
            latest, is_new, self.contents, "app.db is damaged" * files.is_damaged or None
        )

    def _upload(self, work, state, utc):
        snapshot, store = work.snapshot, self.store
        self._dequeue_up_to(snapshot.number - 1)
        store.require_up()
        saved = self.outbox.get(snapshot)
        store.pieces |= dict.fromkeys(saved.brings if saved else (), True)
        if not (saved and saved.needs <= store.pieces.keys()):
            self._dequeue_up_to(snapshot.number)
            raise Damaged(f"the store has lost chunks that {snapshot} builds on")
        store.snapshots[snapshot] = saved
        self.outbox[snapshot], self.basis = saved._replace(brings=frozenset()), (snapshot, saved)

    def _dequeue(self, work, state, utc):
        self._dequeue_up_to(work.snapshot.number)

    def _dequeue_up_to(self, number):
        self.outbox = {one: saved for one, saved in self.outbox.items() if one.number > number}

    def _verify(self, work, state, utc):
        self.store.require_up()
        saved = self.store.snapshots.get(work.request.snapshot)
        if not (saved and self.store.verifies(saved)):
            raise Damaged(f"a chunk of {work.request.snapshot} is damaged")

    def _thin(self, work, state, utc):
        own = {one for one in self.store.valid(state.status) if one.epoch <= state.status.epoch}
        for old in own - retained(own) - {base for _, base in self.store.log.values()}:
            del self.store.snapshots[old]

    def _search(self, work, state, utc):
        self.store.require_up()
        if self.store.has_older_box:
            self.store.log.clear()
        epoch, lost_at = state.status.unsearched
        found = (
            one
            for one in self.store.snapshots
            if one.epoch == epoch and one.number > state.status.number and one.taken_at <= lost_at
        )
        newest = (snapshot := max(found, default=None)) or state.stored_snapshot
        saved = self.store.snapshots.get(newest)
        last = (newest.epoch, saved.moment) if saved else (0, 0)
        end = max(self.store.moments(state.status), default=(0, 0))
        return m.Found(snapshot, None, end > last or state.status.last_entry > last[1] > 0, end[1])

    def _compare(self, work, state, utc):
        return []

    def _drop(self, work, state, utc):
        if is_saved := self._is_all_in(state.status.stored):
            self.change(**Files()._asdict())
        return is_saved

    def _discard(self, work, state, utc):
        if self._is_all_in(state.status.stored) or not self.files.writes:
            self.wipe()
