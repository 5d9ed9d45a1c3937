"""One instance of a World, seen from its data's side."""

from contextlib import contextmanager

from carlos.control.operations import data as operations
from carlos.control.operations import instances
from tests.support import data
from tests.support.world import HOST

WINDOW = 60


@contextmanager
def store_down(world):
    away = world.store.root.rename(world.store.root.with_name("away"))
    yield
    away.rename(world.store.root)


def empty_the_store_under_a_photo(kept):
    """The next snapshot builds on a chunk that is gone, and its upload finds that out."""
    kept.world.visit()
    (kept.paths.data / "photo").write_text("old")
    kept.park("a")
    for chunk in kept.chunks:
        chunk.unlink()


class Kept:
    def __init__(self, world, host=HOST):
        self.world, self.host = world, host
        self.record = record = world.add(host).record
        self.paths = world.layout.instance(record.app_id, record.id)
        self.db = self.paths.database
        self.in_store = world.store.root / "instances" / record.id

    @property
    def instance(self):
        return self.world.box.instances.owned[self.record.id]

    def write(self, *values):
        self.world.visit(self.host)
        data.write(self.db, *values)

    def sleep(self):
        self.world.advance(WINDOW + 5)
        assert self.row.state == "asleep"

    def park(self, *values):
        self.write(*values)
        self.sleep()

    def read(self):
        self.world.visit(self.host)
        return data.read(self.db)

    def do(self, operation, *arguments, **options):
        return self.world.do(operation, self.host, *arguments, **options)

    def restore(self, number=None):
        return self.do(operations.restore_snapshot, operations.RestoreSettings(snapshot=number))

    def verify(self, everything=False):
        return self.do(operations.verify, everything=everything)

    @property
    def row(self):
        return self.do(instances.show_instance)

    @property
    def notices(self):
        return [notice.text for notice in self.row.notices]

    @property
    def snapshots(self):
        """Oldest first."""
        return self.do(operations.list_snapshots).items[::-1]

    @property
    def occasions(self):
        return [snapshot.occasion for snapshot in self.snapshots]

    @property
    def chunks(self):
        return set(self.in_store.glob("chunks/*/*"))
