from ipaddress import ip_network

import pytest

from tests.contract.edge.rig import a_rig, post, request
from tests.contract.http.peers import on_uvloop

FORGED = [
    "X-Forwarded-For: 203.0.113.9",
    "X-Forwarded-Proto: https",
    "X-Forwarded-Host: other.test",
    "X-Forwarded-Ssl: on",
    "Forwarded: for=203.0.113.9",
    "X_Forwarded_For: 203.0.113.66",
    "X-Forwarded_Ssl: on",
    "X-Carlos-Schedule: sync",
    "x-carlos-schedule-at: 1",
    "X_Carlos_Schedule_Kind: once",
]


@on_uvloop
async def test_the_target_arrives_byte_for_byte_and_the_door_learns_who_came():
    target = "/a%2Fb//c?x=%20&x=+"
    async with a_rig() as rig:
        head, _ = await rig.seen_by_app(
            request("User-Agent: me", target=target, host="APP.test.:80")
        )
    assert (head.line, head["host"]) == (f"GET {target} HTTP/1.1", ["APP.test.:80"])
    assert rig.doors.entries == [("visit", "app.test", target.encode(), b"me")]


@pytest.mark.parametrize(
    ("method", "target", "expected"),
    [
        ("GET", "http://App.test/a?b", "/a?b"),
        ("GET", "http://app.test?b", "/?b"),
        ("OPTIONS", "*", "*"),
    ],
)
@on_uvloop
async def test_other_forms_of_target(method, target, expected):
    async with a_rig() as rig:
        head, _ = await rig.seen_by_app(request(method=method, target=target))
    assert head.line == f"{method} {expected} HTTP/1.1"


@on_uvloop
async def test_a_stranger_cannot_forge_where_it_came_from_or_a_tick():
    async with a_rig(trusted_proxies=[ip_network("10.0.0.0/8")]) as rig:
        head, _ = await rig.seen_by_app(request(*FORGED, "My_Own: kept"))
    assert head.fields == [
        ("Host", "app.test"),
        ("X-Forwarded-For", "127.0.0.1"),
        ("X-Forwarded-Proto", "http"),
        ("X-Forwarded-Host", "app.test"),
        ("My_Own", "kept"),
    ]


@on_uvloop
async def test_a_trusted_proxy_is_believed_but_cannot_forge_a_tick():
    async with a_rig(trusted_proxies=[ip_network("::1"), ip_network("127.0.0.0/8")]) as rig:
        head, _ = await rig.seen_by_app(request(*FORGED))
    assert head.fields == [
        ("Host", "app.test"),
        ("X-Forwarded-For", "203.0.113.9, 127.0.0.1"),
        ("X-Forwarded-Proto", "https"),
        ("X-Forwarded-Host", "other.test"),
        ("X-Forwarded-Ssl", "on"),
        ("Forwarded", "for=203.0.113.9"),
    ]


@on_uvloop
async def test_connection_strips_what_it_names_except_framing_host_and_forwarding():
    connection = "Connection: X-Hop, Content-Length, Host, X-Forwarded-For"
    hops = ["X-Hop: 1", "Keep-Alive: 5", "TE: trailers", "Transfer_Encoding: chunked"]
    async with a_rig() as rig:
        head, body = await rig.seen_by_app(post(connection, *hops, body=b"abc"))
    assert body == b"abc"
    assert [name for name, _ in head.fields] == [
        "Host",
        "X-Forwarded-For",
        "X-Forwarded-Proto",
        "X-Forwarded-Host",
        "Content-Length",
    ]


@on_uvloop
async def test_cookies_stay_apart_and_the_version_is_ours():
    cookies = ["a=1; Expires=Wed, 21 Oct 2026 07:28:00 GMT", "b=2", "c=3; HttpOnly"]
    lines = ["HTTP/1.1 302 Found", *(f"Set-Cookie: {cookie}" for cookie in cookies)]
    lines += ["X-Carlos-Version: forged", "Connection: X-Hop", "X-Hop: 1", "Content-Length: 0"]
    async with a_rig() as rig:
        visitor, app = await rig.begin(request())
        app.send("\r\n".join([*lines, "", ""]).encode())
        head = await visitor.head()
    assert (head.line, head["set-cookie"]) == ("HTTP/1.1 302 Found", cookies)
    assert head["x-carlos-version"] == ["v1"]
    assert head["x-hop"] == head["connection"] == []


@pytest.mark.parametrize("mark", ["X-Carlos-Sidecar: 1", "x-carlos-sidecar:"])
@on_uvloop
async def test_any_sidecar_mark_takes_the_sidecar_door(mark):
    async with a_rig() as rig:
        await rig.seen_by_app(request(mark))
    assert rig.doors.entries == [("sidecar", "app.test")]
