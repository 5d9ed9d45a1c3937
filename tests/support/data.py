"""Databases to test with, and ways to harm them."""

import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing


def write(path, *values, wal=False):
    with closing(sqlite3.connect(path)) as db, db:
        if wal:
            db.execute("PRAGMA journal_mode = WAL")
        db.execute("CREATE TABLE IF NOT EXISTS notes (value)")
        db.executemany("INSERT INTO notes VALUES (?)", [(value,) for value in values])


def read(path):
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        return [value for (value,) in db.execute("SELECT value FROM notes")]


def fill(path, megabytes):
    """Small indexed rows, half of whose bytes compress."""
    rng = random.Random(1)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS filler (key INTEGER, body)")
        db.execute("CREATE INDEX IF NOT EXISTS filler_by_key ON filler (key)")
        rows = ((n, rng.randbytes(240).hex()) for n in range(int(megabytes * 1900)))
        db.executemany("INSERT INTO filler VALUES (?, ?)", rows)


def leave_in_wal(path, value):
    """Commit a row from a process that dies before any checkpoint."""
    script = """if True:
        import os, sqlite3, sys
        db = sqlite3.connect(sys.argv[1], isolation_level=None)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("INSERT INTO notes VALUES (?)", sys.argv[2:])
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", script, path, value], check=True)
    assert path.with_name(f"{path.name}-wal").stat().st_size


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def wreck(path):
    """Zero the second page, which is the first table's root."""
    overwrite(path, 4096, bytes(4096))


def flip_bit(path, offset, bit=0):
    """As rot does, without moving the file's modification time."""
    before = path.stat()
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1 << bit]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def tree(root):
    return {
        str(path.relative_to(root)): (
            str(path.readlink()) if path.is_symlink() else path.is_dir() or path.read_bytes()
        )
        for path in root.rglob("*")
    }
