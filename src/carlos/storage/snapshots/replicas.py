"""Reads the Litestream replicas that version 1 of the store can hold. Nothing writes them."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from carlos.base import files
from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import Stage
from carlos.model.errors import Damaged, Unavailable
from carlos.model.records import Replica
from carlos.model.snapshots import Contents, Snapshot
from carlos.model.times import format_time
from carlos.storage.snapshots import databases
from carlos.storage.snapshots.restore import Restored, restore_newest
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.tree import COMPANIONS
from carlos.storage.store import S3Store, Store

_NOTE = "replica.json"
_KEYS = ("access_key_id", "secret_access_key", "session_token")
_DAMAGE = re.compile(
    "no matching backup|checksum|invalid ltx|decode|contiguous|magic", re.IGNORECASE
)
_TRANSIENT = re.compile("operation error S3|no space|connection|timeout|deadline", re.IGNORECASE)
_NO_SNAPSHOT = Restored(Snapshot(0, 0, 0, ""), Contents(), {})


@dataclass(frozen=True)
class Litestream:
    program: Path
    store: S3Store

    @classmethod
    def for_store(cls, store: Store) -> "Litestream | None":
        program = shutil.which("litestream")
        return (
            cls(Path(program).resolve(), store) if program and isinstance(store, S3Store) else None
        )

    @property
    def keys(self) -> dict[str, str]:
        return {f"AWS_{name.upper()}": key for name, key in self.store.settings if name in _KEYS}

    @property
    def environment(self) -> dict[str, str]:
        """Nothing else is inherited: AWS_CA_BUNDLE, for one, breaks its calls."""
        trust = {name: os.environ[name] for name in ("SSL_CERT_FILE",) if name in os.environ}
        return self.keys | trust | ({"AWS_EC2_METADATA_DISABLED": "true"} if self.keys else {})

    def command(self, work: Path, database: Path, prefix: str) -> list[str | Path]:
        """It keeps its own files in `work`."""
        settings = dict(self.store.settings)
        replica = {
            "type": "s3",
            "bucket": self.store.bucket,
            "path": f"{self.store.prefix}/{prefix}".removeprefix("/"),
            "region": settings.get("region", "us-east-1"),
            "endpoint": settings.get("endpoint", ""),
            "force-path-style": "endpoint" in settings,
        }
        watched = {"path": str(database), "meta-path": str(work / "meta"), "replica": replica}
        config = {
            "logging": {"level": "error", "stderr": True},
            "dbs": [watched],
        }
        (work / "config.yml").write_text(json.dumps(config, ensure_ascii=False))
        return [self.program, "restore", "-no-expand-env", "-config", work / "config.yml"]


def prefix_of(series: Series, name: str = "") -> str:
    return f"{series.prefix}/replicas/{name}".removesuffix("/")


def newest_replica(series: Series) -> Replica | None:
    notes = [key for key in series.store.keys(prefix_of(series)) if key.endswith(_NOTE)]
    content = series.store.get(f"{prefix_of(series)}/{max(notes)}") if notes else None
    return Replica.model_validate_json(content) if content else None


def erase_replicas(series: Series, epoch: int, keep: Collection[str]) -> None:
    """Erase those up to this epoch. A later one is a later owner's."""
    named = ((key, key.partition("/")[0]) for key in series.store.keys(prefix_of(series)))
    old = [key for key, name in named if name < f"{epoch + 1:06}" and name not in keep]
    for is_note in (True, False):
        doomed = (key for key in old if key.endswith(_NOTE) == is_note)
        series.store.delete([f"{prefix_of(series)}/{key}" for key in doomed])


def restore_latest(series: Series, replica: Replica, highest: int, target: Path) -> Restored:
    """The newest snapshot and, unless its number is above `highest`, the replica's database."""
    has_snapshot = bool(series.waiting() or series.stored())
    restored = restore_newest(series, target) if has_snapshot else _NO_SNAPSHOT
    if restored.snapshot.number > highest:
        return restored
    if (litestream := Litestream.for_store(series.store)) is None:
        raise Unavailable("its latest writes are in a Litestream replica", "install litestream")
    Stage("restoring the replica")
    try:
        database = _restore(series, litestream, replica, target.parent)
        is_filled = databases.check(database, "the replica")
    except Damaged as error:
        if not has_snapshot:
            raise
        return replace(restored, passed_over=error.message)
    files.make_directory(target)
    for suffix in COMPANIONS:
        (target / f"{DATABASE_NAME}{suffix}").unlink(missing_ok=True)
    files.publish(database, target / DATABASE_NAME)
    filled = {*restored.contents.databases, *[DATABASE_NAME] * is_filled}
    contents = Contents(tuple(sorted(filled)), has_files=True)
    return replace(restored, contents=contents, about=replica.about, has_replica=True)


def _restore(series: Series, litestream: Litestream, replica: Replica, work: Path) -> Path:
    """Litestream verifies each file's checksum. Only what it says of those files is damage."""
    database = work / "replica.db"
    command = litestream.command(work, database, prefix_of(series, replica.name))
    command += ["-timestamp", format_time(replica.until)] if replica.until else []
    done = subprocess.run([*command, database], env=litestream.environment, capture_output=True)
    if done.returncode == 0:
        return database
    reason = done.stderr.decode(errors="replace").strip().rpartition("error=")[2][:300]
    is_damage = _DAMAGE.search(reason) and not _TRANSIENT.search(reason)
    message = f"the replica {replica.name} cannot be restored: {reason or 'Litestream died'}"
    raise (
        Damaged(message)
        if is_damage
        else Unavailable(message, "`carlos db restore` does without it")
    )
