"""Only those who could reach an instance can reach the data that is kept of it."""

from tests.e2e.box.test_accounts import Member

HOST = "shop.localhost"


def assert_cannot_reach(member, account, kept_id):
    kept = f"/v1/accounts/{account}/kept"
    assert member.http.get(kept).json()["items"] == []
    for method, route in (("GET", "/data"), ("POST", "/undelete"), ("DELETE", "")):
        query = {"id": kept_id, "app": "blog", "dir": True}
        assert member.http.request(method, f"{kept}/{HOST}{route}", params=query).status_code == 404


def test_neither_another_account_nor_another_apps_token_reaches_it(start_box):
    box = start_box()
    for name in ("alice", "bob"):
        box.api.post(f"{box.console}/v1/accounts", json={"name": name}).raise_for_status()
    alice, bob = (Member(box, "--account", name) for name in ("alice", "bob"))
    alice.cli("deploy", box.release(), "--app", "shop")
    alice.cli("apps", "delete", "shop")
    (kept,) = alice.json("instances", "list", "--deleted")
    for member in (alice, bob):
        member.cli("deploy", box.release(), "--app", "blog", "--no-instance")

    assert_cannot_reach(bob, "bob", kept["id"])
    assert_cannot_reach(Member(box, "--account", "alice", "--app", "blog"), "alice", kept["id"])

    bob.cli("deploy", box.release(), "--app", "shop")
    bob.cli("apps", "delete", "shop", "--purge")
    assert alice.json("instances", "list", "--deleted") == [kept]
    alice.cli("instances", "undelete", "--host", HOST, "--app", "blog")
    assert box.get(host=HOST).status == 200
