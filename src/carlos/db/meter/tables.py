"""The meter's tables of usage and history, and the queries that are more than a line."""

import json
import sqlite3
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from carlos.model.history import PACKED, WORK, Mark
from carlos.model.records import InstanceRecord
from carlos.model.times import DAY, HOUR

MIGRATIONS = [
    """
    CREATE TABLE usage (
        app_id TEXT NOT NULL, instance_id TEXT NOT NULL, host TEXT NOT NULL, measure TEXT NOT NULL,
        began REAL NOT NULL, ended REAL NOT NULL, amount REAL NOT NULL, grain INTEGER NOT NULL
    );
    CREATE INDEX usage_by_app ON usage (app_id, ended);
    CREATE INDEX usage_by_grain ON usage (grain, began)
    """,
    """
    CREATE TABLE sizes (
        instance_id TEXT PRIMARY KEY, app_id TEXT NOT NULL, host TEXT NOT NULL,
        bytes INTEGER NOT NULL, since REAL NOT NULL
    );
    CREATE INDEX sizes_by_app ON sizes (app_id);
    CREATE TABLE footprints (instance_id TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
    CREATE TABLE history (
        instance_id TEXT, day INTEGER, marks BLOB NOT NULL, PRIMARY KEY (instance_id, day)
    );
    CREATE TABLE last_written (at REAL NOT NULL, awake TEXT NOT NULL);
    INSERT INTO last_written VALUES (0, '[]');
    CREATE TABLE history_began (at REAL NOT NULL)
    """,
]
# A cause is stored under its own name, and none of those starts with this.
COUNT = "#"
WAKES, REQUESTS, EGRESS = "#wakes", "#requests", "#egress"
EARLY_SLEEPS = "#early"
MEMORY, STORAGE = "#memory", "#storage"  # in byte-seconds

HISTORY_DAYS = 32
# Rows of one grain that are older than an age become rows of the next.
_ROLL_UPS = ((0, 2 * HOUR, HOUR), (HOUR, 62 * DAY, DAY))

Row = tuple[str, str, str, str, float, float, float]  # of `usage`, without the grain

_JOIN_WITHIN = 1.0  # no window is shorter, so joining changes no replay


def add_usage(db: sqlite3.Connection, rows: Iterable[Row]) -> None:
    db.executemany("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, 0)", rows)


def change_size(db: sqlite3.Connection, instance: InstanceRecord, size: int, at: float) -> None:
    """Record an instance's stored size.

    A size becomes a row of usage only when it changes, so a sleeper adds no rows.
    """
    query = "SELECT bytes, since FROM sizes WHERE instance_id = ?"
    before, since = db.execute(query, (instance.id,)).fetchone() or (0, at)
    if size == before:
        return
    who = instance.app_id, instance.id, instance.host
    if before and at > since:
        add_usage(db, [(*who, STORAGE, since, at, before * (at - since))])
    db.execute("DELETE FROM sizes WHERE instance_id = ?", (instance.id,))
    if size:
        db.execute("INSERT INTO sizes VALUES (?2, ?1, ?3, ?4, ?5)", (*who, size, at))


def keep_only(db: sqlite3.Connection, instance_ids: Collection[str]) -> None:
    """Stop metering the storage of all other instances.

    Their data has been purged, and a crash may have kept that from being recorded.
    """
    gone, ids = "instance_id NOT IN (SELECT value FROM json_each(?1))", json.dumps([*instance_ids])
    db.execute(
        f"""INSERT INTO usage SELECT app_id, instance_id, host, '{STORAGE}', since, seen,
        bytes * (seen - since), 0 FROM sizes, (SELECT at AS seen FROM last_written)
        WHERE {gone} AND seen > since""",
        (ids,),
    )
    for table in ("sizes", "footprints"):
        db.execute(f"DELETE FROM {table} WHERE {gone}", (ids,))


def extend_history(db: sqlite3.Connection, marks: Iterable[tuple[str, Mark]]) -> None:
    db.executemany(
        """INSERT INTO history VALUES (?, ?, ?)
        ON CONFLICT DO UPDATE SET marks = CAST(marks || excluded.marks AS BLOB)""",
        [(*key, blob) for key, blob in _packed(marks).items()],
    )


def totals(
    db: sqlite3.Connection, app_ids: Collection[str], since: float, until: float, only: str | None
) -> list[tuple[str, str, str, str, float]]:
    """Sum a period's usage, as rows of app, instance, host, measure and amount.

    A row that straddles an end of the period counts in proportion.
    """
    chosen = "app_id IN (SELECT value FROM json_each(?1)) AND instance_id = ifnull(?4, instance_id)"
    return db.execute(
        f"""SELECT app_id, instance_id, host, measure, sum(amount * CASE WHEN ended > began
            THEN (min(ended, ?3) - max(began, ?2)) / (ended - began) ELSE 1 END)
        FROM usage WHERE {chosen} AND ended >= ?2 AND began < ?3 GROUP BY 2, 4
        UNION ALL SELECT app_id, instance_id, host, '{STORAGE}', bytes * (?3 - max(since, ?2))
        FROM sizes WHERE {chosen} AND max(since, ?2) < ?3""",
        (json.dumps(list(app_ids)), since, until, only),
    ).fetchall()


def roll_up(db: sqlite3.Connection, now: float, price_changes: Sequence[float]) -> None:
    """Merge old rows into coarser ones. Rows from different price periods are never merged."""
    db.create_function("sheet_at", 1, partial(bisect_right, price_changes))
    for grain, age, coarser in _ROLL_UPS:
        old = {"grain": grain, "coarser": coarser, "before": (now - age) // coarser * coarser}
        # A size may have held for months, and must not be blurred with a brief one.
        brief = "grain = :grain AND began < :before AND ended - began <= 2 * :coarser"
        db.execute(
            f"""INSERT INTO usage
            SELECT app_id, instance_id, host, measure, min(began), max(ended), sum(amount), :coarser
            FROM usage WHERE {brief}
            GROUP BY instance_id, measure, CAST(began / :coarser AS INTEGER),
            sheet_at(began), sheet_at(ended)""",
            old,
        )
        db.execute(f"DELETE FROM usage WHERE {brief}", old)
        db.execute(
            "UPDATE usage SET grain = :coarser WHERE grain = :grain AND began < :before", old
        )
    db.execute("DELETE FROM history WHERE day < ?", (now // DAY - HISTORY_DAYS,))


def _packed(marks: Iterable[tuple[str, Mark]]) -> dict[tuple[str, int], bytes]:
    """Pack marks into one blob for each instance and day."""
    days: dict[tuple[str, int], list[Mark]] = defaultdict(list)
    for instance_id, (at, seconds, kind) in marks:
        day = days[instance_id, int(at // DAY)]
        if day and day[-1][2] == kind and kind in WORK:
            began, length, _ = day[-1]
            if began <= at <= began + length + _JOIN_WITHIN:
                day[-1] = began, max(length, at + seconds - began), kind
                continue
        day.append((at, seconds, kind))
    return {key: b"".join(PACKED.pack(*mark) for mark in day) for key, day in days.items()}


def read_histories(path: Path, instance_ids: Iterable[str]) -> Iterator[list[Mark]]:
    """Yield each instance's marks in order of time. This blocks, so run it in a job."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        for instance_id in instance_ids:
            days = db.execute("SELECT marks FROM history WHERE instance_id = ?", (instance_id,))
            yield sorted(PACKED.iter_unpack(b"".join(marks for (marks,) in days)))
