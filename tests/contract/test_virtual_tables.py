"""Databases with full-text indexes, which SQLite's own check examines from 3.44 on."""

import sqlite3
from contextlib import closing

import pytest

from carlos.model.errors import Damaged
from carlos.storage.snapshots.databases import check
from tests.support import data

SCHEMAS = {
    "own tokenizer": """
        CREATE VIRTUAL TABLE search USING fts5(value, tokenize = porter);
        INSERT INTO search VALUES ('hello');
        PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = replace(sql, 'porter', 'jieba') WHERE name = 'search'""",
    "own fts4 tokenizer": """
        CREATE VIRTUAL TABLE search USING fts4(value, tokenize=porter);
        PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = replace(sql, 'porter', 'jieba') WHERE name = 'search'""",
    "own module": """
        CREATE VIRTUAL TABLE search USING fts5(value);
        PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = replace(sql, 'fts5', 'vec0') WHERE name = 'search'""",
    "fts4 behind its content": "CREATE VIRTUAL TABLE search USING fts4(value, content=notes)",
    "fts5 behind its content": "CREATE VIRTUAL TABLE search USING fts5(value, content=notes)",
}


@pytest.fixture(params=SCHEMAS)
def database(request, tmp_path):
    data.write(path := tmp_path / "app.db", "not indexed yet")
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            """CREATE TABLE "it's" (a); CREATE INDEX by_a ON "it's" (a);
            INSERT INTO "it's" VALUES ('needle');"""
            + SCHEMAS[request.param]
        )
    return path


def test_it_is_sound(database):
    assert check(database, "app.db")


def test_a_zeroed_page_is_found_wherever_it_is(database):
    good = database.read_bytes()
    for offset in range(4096, len(good), 4096):
        database.write_bytes(good)
        data.overwrite(database, offset, bytes(4096))
        with pytest.raises(Damaged):
            check(database, "app.db")


def test_an_ordinary_index_that_differs_from_its_table_is_found(database):
    database.write_bytes(database.read_bytes().replace(b"needle", b"noodle", 1))
    with pytest.raises(Damaged, match="by_a"):
        check(database, "app.db")
