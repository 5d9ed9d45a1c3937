"""The program that runs a member's SQL. It is launched like an app, and needs no package.

Its input is JSON with the statement, its limits and a list of databases. For each in turn it writes
lines of JSON and then an empty line. It stops early once it has worked or written enough, and the
alarm kills it if one database takes too long.
"""

import json
import math
import os
import resource
import signal
import sqlite3
import stat
import sys
import time
from collections.abc import Iterator

NEEDS_RECOVERY = "recover"  # in place of the JSON: part of the data is in a WAL or a journal
MOST_BYTES = 4 * 2**20  # of one database's rows
_LINE_BYTES = 2**16
_MEMORY = 2**29
_WORKS_FOR = 2


def main() -> None:
    order = json.load(sys.stdin)
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    began, written = time.monotonic(), 0
    for root, name in order["databases"]:
        signal.setitimer(signal.ITIMER_REAL, order["seconds"])
        answer = _answer(root, name, order["sql"], order["rows"])
        signal.setitimer(signal.ITIMER_REAL, 0)
        written += sys.stdout.write(f"{answer}\n\n")
        sys.stdout.flush()
        if written > MOST_BYTES or time.monotonic() - began > _WORKS_FOR:
            break


def _answer(path: str, name: str, sql: str, most_rows: int) -> str:
    try:
        for part in name.split("/"):
            if stat.S_ISLNK(os.lstat(path := f"{path}/{part}").st_mode):  # perhaps to another's
                return json.dumps({"failure": f"{name} is behind a symbolic link"})
        for log in (f"{path}-wal", f"{path}-journal"):
            if os.access(log, os.F_OK) and os.path.getsize(log):
                return NEEDS_RECOVERY
    except OSError:
        return json.dumps({"failure": f"it has no {name}"})
    try:
        # An immutable database is neither locked nor given a -shm file.
        quoted = path.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
        db = sqlite3.connect(f"file:{quoted}?immutable=1&mode=ro", uri=True, isolation_level=None)
        try:
            db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # which rules out VACUUM INTO too
            db.executescript("PRAGMA query_only = ON; PRAGMA temp_store = MEMORY")
            db.text_factory = lambda text: text.decode(errors="replace")
            return "\n".join(map(json.dumps, _pieces(db.execute(sql), most_rows)))
        finally:
            db.close()
    except (sqlite3.Error, ValueError) as error:
        return json.dumps({"failure": str(error)[:500]})
    except MemoryError:
        return json.dumps({"failure": "the statement needs too much memory"})


def _pieces(cursor: sqlite3.Cursor, most_rows: int) -> Iterator[dict[str, object]]:
    if cursor.description is None:
        raise ValueError("the statement is not a query")
    columns = [column[0] for column in cursor.description]
    rows: list[list[object]] = []
    size = passed_on = 0
    for count, row in enumerate(cursor):
        size += sum(len(value) + 8 if isinstance(value, str | bytes) else 8 for value in row)
        if count == most_rows or size > MOST_BYTES:
            limit = f"{count:,} rows" if count == most_rows else f"{MOST_BYTES // 2**20} MiB"
            yield {"columns": columns, "rows": rows}
            yield {"failure": f"its answer is cut short at {limit}"}
            return
        rows.append([_as_json(value) for value in row])
        if size - passed_on > _LINE_BYTES:
            yield {"columns": columns, "rows": rows}
            rows, passed_on = [], size
    yield {"columns": columns, "rows": rows}


def _as_json(value: object) -> object:
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if isinstance(value, float) and math.isinf(value) else value


if __name__ == "__main__":
    main()
