"""What must be true of one instance, judged from outside. The machine never sees this."""

from carlos.model.instance.messages import Drop
from carlos.model.instance.state import Copy


class Violation(AssertionError):
    pass


def require(condition, rule):
    if not condition:
        raise Violation(rule)


class Ledger:
    def __init__(self):
        # An import whose answer never came may or may not have happened, so there can be several.
        self.possible = [set()]
        self.excuse = None  # a fault that can explain a loss at the next start
        self.notices_seen = []
        self.versions_served = {None}
        self.epoch_served = 0
        self.generation = 0  # rises when the data is replaced, which a late answer does not undo

    def note_write(self, write):
        for acknowledged in self.possible:
            acknowledged.add(write)

    def note_installed(self, writes):
        self.generation += 1
        self.possible.append(installed := set(writes))
        return installed

    def note_replaced(self, installed):
        """The import or restore has been acknowledged, so nothing older may be served."""
        for place, acknowledged in enumerate(self.possible):
            if acknowledged is installed:
                del self.possible[:place]
                break

    def check_served(self, state, files):
        spec, status = state.serving.spec, state.status
        require(not files.is_half_migrated, "no half-migrated data is served")
        require(not spec.migrations_after(files.migrated), "a release is served on migrated data")
        require(status.epoch >= self.epoch_served, "epochs never fall")
        self.epoch_served = status.epoch
        if matching := [one for one in self.possible if one <= files.writes]:
            self.possible = matching
        else:
            lost = sorted(self.possible[-1] - files.writes)
            require(self.excuse, f"acknowledged writes {lost} are lost, and no fault explains it")
            news = (one.text for one in status.notices if one not in self.notices_seen)
            is_told = any("was lost" in text or "went back" in text for text in news)
            require(is_told, f"writes {lost} are lost to {self.excuse}, with no notice")
            self.possible = [set(files.writes)]
        self.excuse, self.notices_seen = None, status.notices

    def check_safe(self, state, disk, recorded):
        """`recorded` is the status that the catalog really has."""
        is_dropped = isinstance(state.job, Drop) and not disk.files.writes  # but not yet reported
        if state.copy is Copy.SOUND and not (disk.is_unreadable or is_dropped):
            saved = next(
                (s for n, s in disk.store.snapshots.items() if n.name == recorded.stored), None
            )
            in_store = saved.files.writes if saved else frozenset()
            require(in_store == disk.files.writes, "`safe` is true only if the store has it all")

    def check_snapshot(self, saved):
        require(saved.version in self.versions_served, "a snapshot names a release that has served")
        require(not saved.files.is_half_migrated, "no half-migrated data is saved")
