"""The app of the lost-disk soak. `PUT /KIND/NUMBER/SLOT` stores a number, and `GET /all` lists."""

import json
import os
import socket
import sqlite3
import sys
from pathlib import Path

RECORD = 5000  # bytes, so that records straddle both SQLite's pages and the log's pieces

db = sqlite3.connect(os.environ["CARLOS_DB"], isolation_level=None)
db.execute(f"PRAGMA journal_mode = {os.environ['JOURNAL']}")
db.execute("PRAGMA wal_autocheckpoint = 20")  # so that most rounds reuse the WAL from its start
for table in ("inserted", "updated"):
    db.execute(f"CREATE TABLE IF NOT EXISTS {table} (slot INTEGER PRIMARY KEY, record)")
root = Path(os.environ["CARLOS_DATA_DIR"])


def write(kind, number, slot):
    record = b"%09d " % number * (RECORD // 10)
    if kind in ("inserted", "updated"):
        upsert = "VALUES (?, ?) ON CONFLICT (slot) DO UPDATE SET record = excluded.record"
        db.execute(f"INSERT INTO {kind} {upsert}", (slot, record))
    elif kind == "renamed":
        (root / "uploads").mkdir(exist_ok=True)
        (root / "upload.tmp").write_bytes(record)
        (root / "upload.tmp").replace(root / "uploads" / str(slot))
    else:
        descriptor = os.open(root / kind, os.O_WRONLY | os.O_CREAT, 0o600)
        os.pwrite(descriptor, record, slot * RECORD)
        os.close(descriptor)


def read():
    """SQLite's verdict, and for each kind and slot the number in its record."""
    found = {
        table: dict(db.execute(f"SELECT slot, record FROM {table}"))
        for table in ("inserted", "updated")
    }
    found["renamed"] = {path.name: path.read_bytes() for path in root.glob("uploads/*")}
    for kind in ("appended", "overwritten"):
        content = (root / kind).read_bytes() if (root / kind).exists() else b""
        starts = range(0, len(content), RECORD)
        found[kind] = {at // RECORD: content[at : at + RECORD] for at in starts}
    return {
        "check": db.execute("PRAGMA integrity_check").fetchone()[0],
        "found": {
            kind: {slot: number_in(record) for slot, record in records.items()}
            for kind, records in found.items()
        },
    }


def number_in(record):
    is_whole = record[:9].isdigit() and record == record[:10] * (RECORD // 10)
    return int(record[:9]) if is_whole else "torn"


listener = socket.create_server(sys.argv[2], family=socket.AF_UNIX)
while True:
    with listener.accept()[0] as connection:
        method, target, *_ = (connection.recv(65536) or b"- -").decode().split()
        if method == "PUT":
            _, kind, number, slot = target.split("/")
            write(kind, int(number), int(slot))
        answer = json.dumps(read() if target == "/all" else None).encode()
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(answer)
        connection.sendall(head + answer)
