import asyncio
import sqlite3
from contextlib import closing

import pytest

from carlos.catalog import ABSENT, ListAgain, SqliteCatalog, commit_all, list_all, load, until
from carlos.core.records import Name
from carlos.system.formats import NewerFormat

A, B = Name(key="a"), Name(key="b")


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield lambda work: runner.run(asyncio.wait_for(work, 30))


@pytest.fixture
def catalog(tmp_path):
    with closing(SqliteCatalog(tmp_path / "catalog.db", history=4)) as catalog:
        yield catalog


def test_a_commit_applies_whole_or_not_at_all(run, catalog):
    assert run(catalog.commit(conditions={"x": ABSENT}, puts={"x": A, "y": A}))
    stored = run(load(catalog, "x", Name))
    assert not run(catalog.commit(conditions={"x": ABSENT}, puts={"x": B}, deletes=["y"]))
    assert run(catalog.get("y")) is not None
    assert run(catalog.commit(conditions=stored.unchanged, puts={"x": B}, deletes=["y"]))
    assert not run(catalog.commit(conditions=stored.unchanged, puts={"x": A}))
    assert (run(load(catalog, "x", Name)).record, run(catalog.get("y"))) == (B, None)


def test_a_commit_takes_128_operations_and_a_listing_any_number(run, catalog):
    many = {f"many/{number:04}": A for number in range(2100)}
    with pytest.raises(ValueError, match="128"):
        run(catalog.commit(puts=many))
    run(commit_all(catalog, {**many, "many": A, "many0": A}))
    assert [entry.key for entry in run(list_all(catalog, "many/")).entries] == list(many)


def test_a_watch_gives_its_prefixs_changes_in_order(run, catalog):
    run(catalog.commit(puts={"p/1": A}))
    revision = run(catalog.page("p/")).revision
    run(catalog.commit(puts={"p/2": A, "other": A}))
    run(catalog.commit(deletes=["p/1"]))
    changes = run(catalog.watch("p/", revision))
    assert [(change.key, change.value is None) for change in changes] == [
        ("p/2", False),
        ("p/1", True),
    ]


def test_a_watch_that_fell_behind_is_told_to_list_again(run, catalog):
    for number in range(6):
        run(catalog.commit(puts={f"p/{number}": A}))
    with pytest.raises(ListAgain):
        run(catalog.watch("p/", 1))


def test_waiting_for_a_key_outlasts_a_flood_of_others(run, catalog):
    async def scenario():
        waiting = asyncio.create_task(until(catalog, "x", Name, lambda found: found == B))
        await catalog.commit(puts={"x": A, "x2": B})
        await catalog.commit(puts={f"other/{number}": A for number in range(20)})
        assert not waiting.done()
        await catalog.commit(puts={"x": B})
        await waiting

    run(scenario())


def test_a_newer_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "catalog.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(NewerFormat, match="format 99"):
        SqliteCatalog(tmp_path / "catalog.db")
