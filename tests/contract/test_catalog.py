import asyncio
import sqlite3
import ssl
import subprocess
from contextlib import AsyncExitStack, closing, suppress

import pytest

from carlos.base.files import NewerFormat
from carlos.db.catalog.etcd import EtcdCatalog, Fenced
from carlos.db.catalog.gateway import Etcd, EtcdRefused
from carlos.db.catalog.interface import ABSENT, ListAgain, commit_all, follow, list_all, load, until
from carlos.db.catalog.sqlite import SqliteCatalog
from carlos.model.records import Name
from tests.support.etcd import Cluster
from tests.support.relay import Relay

A, B = Name(key="a"), Name(key="b")
QUICK_ELECTION = "--heartbeat-interval=20", "--election-timeout=100"


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield lambda work: runner.run(asyncio.wait_for(work, 30))


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path / "etcd", 1, *QUICK_ELECTION)
    yield cluster.until_ready()
    cluster.stop()


@pytest.fixture
def open_etcd(run):
    stack = AsyncExitStack()
    yield lambda etcd, **options: run(stack.enter_async_context(EtcdCatalog.open(etcd, **options)))
    run(stack.aclose())


@pytest.fixture(params=["sqlite", "etcd"])
def catalog(request, tmp_path, open_etcd):
    if request.param == "etcd":
        yield open_etcd(Etcd(request.getfixturevalue("cluster").urls), history=4)
    else:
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
    run(catalog.watch("p/1", revision))  # etcd's may come one at a time
    changes = run(catalog.watch("p/", revision))
    assert [(change.key, change.value is None) for change in changes] == [
        ("p/2", False),
        ("p/1", True),
    ]


def test_a_watch_that_fell_behind_is_told_to_list_again(run, catalog):
    for number in range(6):
        run(catalog.commit(puts={f"p/{number}": A}))
    run(catalog.watch("p/5", run(catalog.get("p/4")).revision))
    with pytest.raises(ListAgain):
        run(catalog.watch("p/", 1))


def test_following_makes_up_for_lost_history(run, catalog):
    run(catalog.commit(puts={"p/same": A, "p/gone": A}))
    following = follow(catalog, "p/")
    assert len(run(anext(following))) == 2
    run(catalog.commit(puts={"p/new": A}, deletes=["p/gone"]))
    run(catalog.commit(puts={f"other/{number}": A for number in range(20)}))
    run(catalog.commit(puts={"last": A}))
    with suppress(ListAgain):
        run(catalog.watch("last", run(catalog.get("last")).revision - 1))
    changes = run(anext(following))
    assert {change.key: change.value is None for change in changes} == {
        "p/new": False,
        "p/gone": True,
    }
    run(following.aclose())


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


def test_a_commit_whose_answer_was_lost_is_known_to_have_applied(run, cluster, open_etcd):
    relay = Relay(int(cluster.urls[0].rpartition(":")[2]))
    catalog = open_etcd(Etcd([f"http://127.0.0.1:{relay.port}", *cluster.urls]))
    revision, relay.carries_back = run(catalog.page("")).revision, False
    assert run(catalog.commit(conditions={"x": ABSENT}, puts={"x": A}))
    assert [change.key for change in run(catalog.watch("", revision))] == ["x"]
    assert not run(catalog.commit(conditions={"x": ABSENT}, puts={"x": A}))
    relay.close()


def test_a_box_whose_lease_has_ended_commits_nothing(run, cluster, open_etcd):
    catalog = open_etcd(Etcd(cluster.urls))
    lease = cluster.call("lease/grant", TTL=60)["ID"]
    run(catalog.commit(puts={"present": A}, leases={"present": lease}))
    catalog.fence = run(load(catalog, "present", Name)).unchanged
    assert run(catalog.commit(puts={"x": A}))
    cluster.call("lease/revoke", ID=lease)
    with pytest.raises(Fenced):
        run(catalog.commit(puts={"x": B}))
    assert run(load(catalog, "x", Name)).record == A


def test_etcds_history_is_compacted(run, cluster, open_etcd):
    catalog = open_etcd(Etcd(cluster.urls), kept=0.05)

    async def write_until_compacted():
        while "compacted" not in cluster.call("kv/range", key="AA==", revision=1).get("error", ""):
            await catalog.commit(puts={"x": A})

    run(write_until_compacted())


def test_etcd_with_tls_and_a_password(run, open_etcd, tmp_path):
    ca, key, pem = (tmp_path / name for name in ("ca.pem", "key.pem", "both.pem"))
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /O=tests"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", ca], check=True, capture_output=True)
    pem.write_text(ca.read_text() + key.read_text())
    (tls := ssl.create_default_context(cafile=ca)).load_cert_chain(pem)
    options = [f"--cert-file={ca}", f"--key-file={key}", f"--trusted-ca-file={ca}"]
    cluster = Cluster(
        tmp_path / "etcd", 1, *options, "--client-cert-auth", *QUICK_ELECTION, tls=tls
    )
    try:
        cluster.until_ready().call("auth/user/add", name="root", password="secret")
        cluster.call("auth/role/add", name="root")
        cluster.call("auth/user/grant", user="root", role="root")
        cluster.call("auth/enable")
        named = tmp_path / "named.pem"
        request = ["openssl", "req", "-x509", "-subj", "/CN=root", "-CA", ca, "-CAkey", key]
        subprocess.run([*request, "-key", key, "-out", named], check=True, capture_output=True)
        named.write_text(named.read_text() + key.read_text())
        with pytest.raises(EtcdRefused, match="--etcd-cert, as it has a common name"):
            open_etcd(Etcd(cluster.urls, ca, named, "root", "secret"))
        for user, password in (("", ""), ("root", "wrong")):
            with pytest.raises(EtcdRefused, match="CARLOS_ETCD_USER"):
                open_etcd(Etcd(cluster.urls, ca, pem, user, password))
        catalog = open_etcd(Etcd(cluster.urls, ca, pem, "root", "secret"))
        revision = run(catalog.page("")).revision
        catalog.gateway._http.headers["Authorization"] = "expired.1"
        run(catalog.commit(puts={"x": A}))
        assert [change.key for change in run(catalog.watch("", revision))] == ["x"]
    finally:
        cluster.stop()
