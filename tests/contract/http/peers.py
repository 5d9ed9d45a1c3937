"""Real sockets that a test plays by hand, on either side of the code under test."""

import asyncio
import functools
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass

import uvloop

PATIENCE = 20


def on_uvloop(test):
    """Run an async test. An error that only the loop got to see fails it too."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        unhandled = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, c: unhandled.append(c))
            async with asyncio.timeout(3 * PATIENCE):
                await test(*args, **kwargs)

        uvloop.run(main())
        assert not unhandled

    return run


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


@dataclass
class Head:
    line: str
    fields: list[tuple[str, str]]

    @property
    def status(self):
        return int(self.line.split()[1])

    def __getitem__(self, name):
        """Every value of a header, so that a duplicate cannot go unnoticed."""
        return [value for key, value in self.fields if key.lower() == name]


class Peer:
    """One end of a connection, with a parser of its own that shares nothing with the product's."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.trailers = b""

    def send(self, data):
        self.writer.write(data)

    async def head(self):
        line, *fields = (await self.reader.readuntil(b"\r\n\r\n"))[:-4].decode().split("\r\n")
        return Head(line, [tuple(field.split(": ", 1)) for field in fields])

    async def chunk(self):
        size = int(await self.reader.readline(), 16)
        if size:
            return (await self.reader.readexactly(size + 2))[:-2]
        while (line := await self.reader.readuntil(b"\r\n")) != b"\r\n":
            self.trailers += line
        return b""

    async def body(self, head):
        if head["transfer-encoding"]:
            chunks = []
            while chunk := await self.chunk():
                chunks.append(chunk)
            return b"".join(chunks)
        return await self.reader.readexactly(int(*head["content-length"] or ["0"]))

    async def message(self):
        head = await self.head()
        return head, await self.body(head)

    async def rest(self):
        """Everything up to an orderly close."""
        return await self.reader.read()

    async def answer(self, body=b"ok"):
        request = await self.message()
        self.send(ok(body))
        return request

    def close(self):
        self.writer.transport.abort()


def ok(body=b"ok"):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


class App:
    """A unix socket whose connections the test picks up one by one."""

    def __init__(self, path):
        self.path = path
        self.peers = []
        self._waiting = asyncio.Queue()
        self._server = None

    async def listen(self):
        self._server = await asyncio.start_unix_server(
            self._connected, self.path, limit=2**17, backlog=256
        )

    def _connected(self, reader, writer):
        self.peers.append(Peer(reader, writer))
        self._waiting.put_nowait(self.peers[-1])

    async def accept(self):
        return await self._waiting.get()

    def stop(self):
        if self._server:
            self._server.close()
        for peer in self.peers:
            peer.close()


@asynccontextmanager
async def an_app(*, listening=True):
    with tempfile.TemporaryDirectory() as directory:  # pytest's paths are too long for a socket
        app = App(f"{directory}/app.sock")
        if listening:
            await app.listen()
        try:
            yield app
        finally:
            app.stop()
