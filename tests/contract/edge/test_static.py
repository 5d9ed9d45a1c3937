"""Static files at a real edge, from a folder that the test fills."""

import asyncio
import os
import shutil
from contextlib import asynccontextmanager

import pytest

from carlos.edge import static
from carlos.model.errors import NoProcess
from carlos.model.records import Plan, Release
from tests.contract.edge.rig import a_rig, post, request
from tests.contract.http.peers import on_uvloop, until


class FakeFiles:
    def __init__(self, root, files, *, id="r1", web=False, folders=None, **plan):
        self.path, self.sent = root / id, []
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)
        self.release = Release(
            **{"id": id, "version": id, "app_id": "a", "created_at": 0, "sha256": "", "size": 0},
            procfile={"web": "./app"} if web else {},
            plan=Plan(static=folders or {"/": "."}, **plan),
        )

    def blocks(self, target):
        return target == b"/blocked.html"

    async def root(self):
        return str(self.path)

    def count(self, sent):
        self.sent.append(sent)


@asynccontextmanager
async def serving(files):
    """Yields the rig, with a `get` that uses one connection, so each answer must be well framed."""
    async with a_rig() as rig:
        rig.doors.static, visitor = files, await rig.send(b"")

        async def get(target, *lines, method="GET"):
            visitor.send(request(*lines, target=target, method=method))
            head = await visitor.head()
            return head, b"" if method == "HEAD" else await visitor.body(head)

        rig.get = get
        yield rig


async def answers(rig, *targets):
    return [((got := await rig.get(target))[0].status, got[1]) for target in targets]


@on_uvloop
async def test_a_file_has_its_type_and_opens_no_door(tmp_path):
    types = {
        "a.html": "text/html; charset=utf-8",
        "a.CSS": "text/css; charset=utf-8",
        "a.mjs": "text/javascript; charset=utf-8",
        "a.svg": "image/svg+xml",
        "a.woff2": "font/woff2",
        "a.wasm": "application/wasm",
        "a.tar.gz": "application/gzip",
        "LICENSE": "application/octet-stream",
    }
    files = FakeFiles(tmp_path, {name: name.encode() for name in types})
    async with serving(files) as rig:
        for name, expected in types.items():
            head, body = await rig.get(f"/{name}?v=1")
            assert (head.status, head["content-type"], body) == (200, [expected], name.encode())
            assert (head["x-carlos-version"], head["content-encoding"]) == (["r1"], [])
        head, _ = await rig.get("/a.html", method="HEAD")
        assert (head["content-length"], await answers(rig, "/a.svg")) == (["6"], [(200, b"a.svg")])
        assert (rig.doors.entries, len(files.sent)) == ([], len(types) + 2)


@on_uvloop
async def test_a_tag_follows_the_content_through_deploys_and_rollbacks(tmp_path):
    first = FakeFiles(tmp_path, {"same": b"1", "other": b"1"})
    second = FakeFiles(tmp_path, {"same": b"1", "other": b"2"}, id="r2")
    async with serving(first) as rig:

        async def status(target, *lines):
            return (await rig.get(target, *lines))[0].status

        (tag,) = (await rig.get("/other"))[0]["etag"]
        for header in (tag, f'"x", W/{tag}', "*"):
            head, _ = await rig.get("/other", f"If-None-Match: {header}")
            assert (head.status, head["etag"], head["content-length"]) == (304, [tag], [])
        rig.doors.static = second
        assert [await status(one, f"if-none-match: {tag}") for one in ("/same", "/other")] == [
            304,
            200,
        ]
        assert [await status(one, f"If-Match: {tag}") for one in ("/same", "/other")] == [200, 412]
        (newer,) = (await rig.get("/other"))[0]["etag"]
        rig.doors.static = first
        assert await status("/other", f"If-None-Match: {newer}") == 200
        assert await status("/other", "If-Modified-Since: Fri, 01 Jan 2100 00:00:00 GMT") == 200


@pytest.mark.parametrize("size", [1000, 700_000, 17 * 2**20])
@on_uvloop
async def test_ranges(tmp_path, size):
    content = os.urandom(size)
    async with serving(FakeFiles(tmp_path, {"f": content, "empty": b""})) as rig:
        (tag,) = (await rig.get("/f", method="HEAD"))[0]["etag"]
        for asked, start, end in [
            ("0-0", 0, 1),
            ("10-", 10, size),
            ("-7", size - 7, size),
            (f"-{size * 2}", 0, size),
            (f"{size - 2}-{size * 2}", size - 2, size),
        ]:
            head, body = await rig.get("/f", f"Range: bytes={asked}", f"If-Range: {tag}")
            assert (head.status, body == content[start:end]) == (206, True)
            assert head["content-range"] == [f"bytes {start}-{end - 1}/{size}"]
        for asked in (f"{size}-", "-0"):
            head, _ = await rig.get("/f", f"Range: bytes={asked}")
            assert (head.status, head["content-range"]) == (416, [f"bytes */{size}"])
        for lines in (
            ["Range: bytes=5-2"],
            ["Range: bytes=0-1,5-6"],
            ["Range: bytes=-"],
            ["Range: bytes=0-1", 'If-Range: "old"'],
        ):
            head, body = await rig.get("/f", *lines)
            assert (head.status, body == content) == (200, True)
        assert (await rig.get("/empty", "Range: bytes=0-"))[0].status == 200


@on_uvloop
async def test_a_precompressed_file_goes_to_those_who_take_it(tmp_path):
    files = {"a.js": b"plain", "a.js.br": b"br", "a.js.gz": b"gzip", "b.js": b"b", "c.js.gz": b"c"}
    async with serving(FakeFiles(tmp_path, files)) as rig:
        tags = set()
        for accepted, expected in [
            ("gzip, deflate, br, zstd", "br"),
            ("GZIP;q=0.5, br;q=0", "gzip"),
            ("*, br; q=0.0", "gzip"),
            ("identity", "plain"),
            ("", "plain"),
        ]:
            head, body = await rig.get("/a.js", f"Accept-Encoding: {accepted}")
            assert (body.decode(), head["vary"]) == (expected, ["Accept-Encoding"])
            assert head["content-encoding"] == [expected] * (expected != "plain")
            assert head["content-type"] == ["text/javascript; charset=utf-8"]
            tags.update(head["etag"])
        assert len(tags) == 3
        assert (await rig.get("/a.js", "Accept-Encoding: br", "Range: bytes=1-2"))[1] == b"la"
        assert (await rig.get("/b.js", "Accept-Encoding: br"))[0]["vary"] == []
        assert (await rig.get("/c.js", "Accept-Encoding: gzip"))[0].status == 404


@on_uvloop
async def test_index_pages_and_missing_ones(tmp_path):
    pages = [
        "index.html",
        "é d/index.html",
        "about.html",
        "about/x.txt",
        "404.html",
        "blocked.html",
    ]
    async with serving(FakeFiles(tmp_path, {name: name.encode() for name in pages})) as rig:
        assert await answers(
            rig, "/", "/%C3%A9%20d/", "/about", "/about/", "/blocked", "/a%00"
        ) == [
            *((200, page.encode()) for page in pages[:3]),
            *[(404, b"404.html")] * 3,
        ]
        for target in ("/%C3%A9%20d?a=1", "//é%20d?a=1"):
            head, _ = await rig.get(target)
            assert (head.status, head["location"]) == (301, ["/%C3%A9%20d/?a=1"])
        assert (await rig.get("/nope", "If-None-Match: *", "Range: bytes=0-1"))[1] == b"404.html"
        head, _ = await (await rig.send(post(body=b"x"))).message()
        assert (head.status, head["allow"], head["connection"]) == (405, ["GET, HEAD"], ["close"])


@on_uvloop
async def test_a_single_page_app_answers_its_routes_and_not_its_missing_assets(tmp_path):
    files = FakeFiles(tmp_path, {"d/index.html": b"app"}, folders={"/": "d"}, single_page=True)
    async with serving(files) as rig:
        assert await answers(rig, "/users/7", "/users/", "/old.js", "/.git/config") == [
            *[(200, b"app")] * 2,
            *[(404, b"not found\n")] * 2,
        ]
        assert (await rig.get("/users/jo.doe", "Accept: text/html,*/*"))[1] == b"app"


@on_uvloop
async def test_what_is_private_or_outside_is_never_served(tmp_path):
    private = [".env", ".git/config", "d/.x", "carlos.toml", "Procfile", ".well-known/.y"]
    public = [".well-known/security.txt", "d/Procfile", ".out/a.js", "a.js"]
    folders = {"/": ".", "/d": "d", "/dot": ".out", "/away": "away"}
    files = FakeFiles(
        tmp_path, dict.fromkeys(private, b"private") | dict.fromkeys(public, b"ok"), folders=folders
    )
    (tmp_path / "outside").write_bytes(b"private")
    links = {"abs": tmp_path / "outside", "rel": "../outside", "away": tmp_path, "env": ".env"}
    links |= {"toml": "carlos.toml", "loop": "loop", "a.js.gz": "../outside", "inner": "a.js"}
    for name, target in links.items():
        (files.path / name).symlink_to(target)
    os.mkfifo(files.path / "pipe")
    refused = [*private, "abs", "rel", "away/outside", "env", "toml", "loop", "pipe", "%2eenv"]
    refused += [
        "../outside",
        "d/%2e%2e/carlos.toml",
        "d/..%2f..%2foutside",
        "carlos.toml/",
        "x" * 5000,
    ]
    refused += [f"/{tmp_path}/outside", ".well-known/../.env", "d"]
    async with serving(files) as rig:
        for name in refused:
            assert await answers(rig, f"/{name}") == [(404, b"not found\n")], name
        allowed = ["/.well-known/security.txt", "/d/Procfile", "/dot/a.js", "/inner"]
        assert await answers(rig, *allowed) == [(200, b"ok")] * 4
        assert (await rig.get("/a.js", "Accept-Encoding: gzip"))[1] == b"ok"


@on_uvloop
async def test_an_app_gets_all_that_is_not_a_file(tmp_path):
    content = {
        "s/a.css": b"css",
        "s/404.html": b"",
        "s/index.html": b"",
        "s/b.html": b"",
        "top": b"",
    }
    files = FakeFiles(tmp_path, content, web=True, folders={"/static": "s"}, single_page=True)
    async with serving(files) as rig:
        assert await answers(rig, "/static/a.css") == [(200, b"css")]
        assert (await rig.get("/static"))[0]["location"] == ["/static/"]
        for data in (
            *(
                request(target=one)
                for one in ("/static/b", "/statica.css", "/top", "/static/../top")
            ),
            post(target="/static/a.css"),
            request("Connection: Upgrade", "Upgrade: websocket", target="/static/"),
        ):
            head, _ = await rig.seen_by_app(data.replace(b"\r\n\r\n", b"\r\nX: y\r\n\r\n"))
            assert head.line == data.partition(b"\r\n")[0].decode()
            rig.doors.upstream.close()


@on_uvloop
async def test_a_visitor_who_waits_for_an_app_that_becomes_a_site_gets_the_site(tmp_path):
    async with a_rig() as rig:
        rig.doors.awake.clear()
        visitor = await rig.send(request())
        await until(lambda: rig.doors.held)
        rig.doors.static, rig.doors.failure = (
            FakeFiles(tmp_path, {"index.html": b"new"}),
            NoProcess(),
        )
        rig.doors.awake.set()
        assert (await visitor.message())[1] == b"new"


@pytest.mark.parametrize(("size", "requests"), [(2**28, 1), (2**13, 2**15)])
@on_uvloop
async def test_a_client_that_does_not_read_is_not_sent_ahead(tmp_path, size, requests):
    files = FakeFiles(tmp_path, {"f": b""})
    os.truncate(files.path / "f", size)
    async with serving(files) as rig:
        await rig.send(request(target="/f") * requests)
        await until(lambda: any(client.congested for client in rig.edge._clients))
        for _ in range(20):
            assert (await rig.get("/f", "Range: bytes=0-0"))[1] == b"\0"
        held = (
            len(one.unsent) + one.transport.get_write_buffer_size() for one in rig.edge._clients
        )
        assert max(held) < 2**20


@on_uvloop
async def test_a_download_whose_release_is_removed_looks_broken(tmp_path):
    files = FakeFiles(tmp_path, {"f": b""})
    os.truncate(files.path / "f", 2**28)
    async with serving(files) as rig:
        visitor = await rig.send(request(target="/f"))
        head = await visitor.head()
        shutil.rmtree(files.path)
        with pytest.raises(asyncio.IncompleteReadError):
            await visitor.body(head)
        assert (await rig.get("/f"))[0].status == 404


@on_uvloop
async def test_the_files_in_memory_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(static, "_HELD_BYTES", 50_000)
    content = {str(number): bytes([number]) * 10_000 for number in range(20)}
    async with serving(FakeFiles(tmp_path, content)) as rig:
        for name in [*content, *content]:
            assert await answers(rig, f"/{name}") == [(200, content[name])]
        assert len(rig.edge._static._found) == 4
