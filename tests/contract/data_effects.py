"""One instance's data behind two kinds of effects: the simulation's fake ones, and the real ones.

A test chooses each piece of work. The machine only records the results, so that the next piece
sees the state that it would see in a box.
"""

import io
from contextlib import contextmanager
from itertools import count

from carlos.base import files
from carlos.model.instance import messages as m
from carlos.model.instance.recording import record
from carlos.model.instance.state import Copy, InstanceState, Settings
from carlos.model.instance.step import Step
from carlos.model.records import App, DataStatus, InstanceRecord, LastGood, Release
from carlos.model.run_spec import RunSpec
from carlos.model.snapshots import Contents, Occasion
from carlos.storage.local import sizes_if_saved
from carlos.storage.services import Data
from carlos.storage.snapshots import chunks
from tests.simulation.disk import Disk, Files, Store
from tests.support import data
from tests.support.keeping import store_down
from tests.support.world import MIDNIGHT

RECORD = InstanceRecord(
    id="i", created_at=0, app_id="a", host="i", sealed_admin_token="", sealed_instance_key=""
)
MIGRATING = RunSpec(
    App(id="a", created_at=0, account_id="", name="a", release_id="r2"),
    RECORD,
    Release(
        id="r2",
        created_at=0,
        app_id="a",
        version="v2",
        sha256="",
        size=0,
        procfile={"web": "", "release": "migrate"},
    ),
)


class Rig:
    """The steps that both kinds share."""

    def __init__(self):
        self._numbers = count(1)
        self._start(DataStatus())

    def restart(self, status=None):
        """Forget all that the catalog does not have."""
        self._start(status or self.state.status)

    def _start(self, status):
        self.state = InstanceState(Settings(0, True, True, False), RECORD, status, LastGood(), 0)

    def amend(self, **changes):
        self.state.status = self.state.status.but(**changes)

    def do(self, work):
        result = self.perform(work)
        record(Step(self.state, m.Now(0, self.utc)), m.Done(work, result))
        return result

    def check(self):
        self.state.copy = Copy.UNCHECKED
        return self.do(m.Check(is_urgent=True))

    def open(self, *, migrates=False):
        assert self.check().fault is None
        self.state.copy, self.state.is_migrating = Copy.IN_USE, migrates
        self.do(m.Open(MIGRATING))

    def close(self, *, cleanly=True):
        self.state.stopped_cleanly = cleanly
        return self.do(m.Close())

    def run_app(self, *writes, stops_cleanly=True):
        self.open()
        for write in writes:
            self.write(write)
        self.close(cleanly=stops_cleanly)

    def capture(self, occasion=Occasion.PARK, *, is_afresh=False):
        at_rest = None if self.state.copy is Copy.IN_USE else self.state.sealed
        number, tickets = next(self._numbers), frozenset()
        moment = int(self.utc * 1000) + number
        return self.do(
            m.Capture(occasion, number, 0, at_rest, is_afresh, True, tickets, None, False, moment)
        )

    def upload(self, snapshot):
        self.do(m.Upload(snapshot, is_urgent=True))
        self.do(m.Dequeue(snapshot))
        return snapshot

    def park(self, *writes):
        """Run the app, and put what it leaves in the store."""
        self.run_app(*writes)
        assert self.check().fault is None
        return self.upload(self.capture().snapshot)

    def verify(self, snapshot):
        self.do(m.Verify(m.Save(None, snapshot=snapshot)))

    def evict(self):
        self.amend(dropped=True)
        return self.do(m.Drop())

    def fetch(self):
        self.check()
        installed = self.do(m.Fetch())
        self.do(m.Unstage())
        return installed

    def install(self, write):
        built, contents = self.build(write)
        return self.do(m.Install(m.Replace(built, contents, {}, is_import=True)))


class FakeRig(Rig):
    utc = MIDNIGHT

    def __init__(self):
        super().__init__()
        self.disk = Disk(Store())
        self.write, self.wreck, self.lose_disk = self.disk.write, self.disk.wreck, self.disk.wipe

    def perform(self, work):
        return self.disk.perform(work, self.state, self.utc)

    @property
    def writes(self):
        return sorted(self.disk.files.writes)

    @property
    def in_store(self):
        return sorted(self.disk.store.snapshots)

    @property
    def is_surveyed_as_saved(self):
        return self.disk.survey(self.state.status) is not None

    def build(self, write):
        return Files(frozenset({write})), Contents((), True)

    def damage_as_the_app(self):
        self.disk.change(is_damaged=True)

    def lose_piece(self, epoch, write):
        del self.disk.store.pieces[epoch, write]

    def damage_piece(self, epoch, write):
        self.disk.store.pieces[epoch, write] = False

    @contextmanager
    def store_down(self):
        self.disk.store.is_down = True
        yield
        self.disk.store.is_down = False


class RealRig(Rig):
    """A write is a row in app.db. It also leaves a file, so that it has a chunk of its own."""

    def __init__(self, world):
        super().__init__()
        self.world, self.paths = world, world.layout.instance(RECORD.app_id, RECORD.id)

    @property
    def utc(self):
        return self.world.clock.utc()

    def perform(self, work):
        return self.world.run(self.world.box.instances.effects.perform(work, None, self.state))

    def restart(self, status=None):
        super().restart(status)
        self.world.run(self.world.runtime.close(RECORD))

    @property
    def writes(self):
        return sorted(data.read(self.paths.database)) if self.paths.database.exists() else []

    @property
    def in_store(self):
        return sorted(self._series.listed())

    @property
    def is_surveyed_as_saved(self):
        status = self.state.status
        copy = RECORD.app_id, RECORD.id, status.stored, status.dropped
        return sizes_if_saved(self.world.layout, [copy]) != [None]

    def write(self, write, directory=None):
        directory = directory or self.paths.data
        data.write(directory / "app.db", write)
        (directory / write).write_text(write)

    def build(self, write):
        built = self.world.layout.incoming / files.new_id()
        files.make_directory(built / "data")
        self.write(write, built / "data")
        return str(built), Contents(("app.db",), True)

    def wreck(self):
        data.wreck(self.paths.database)

    damage_as_the_app = wreck

    def lose_disk(self):
        files.remove_tree(self.paths.root)

    def lose_piece(self, epoch, write):
        self._chunk(epoch, write).unlink()

    def damage_piece(self, epoch, write):
        self._chunk(epoch, write).write_bytes(chunks.encode(b"something else"))

    def store_down(self):
        return store_down(self.world)

    @property
    def _series(self):
        return Data(self.world.box.services, RECORD, self.state.status).series

    def _chunk(self, epoch, write):
        ((name, _),) = chunks.split(io.BytesIO(write.encode()))
        return self.world.store.root / self._series.chunk_key(epoch, name)
