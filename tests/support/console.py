"""The real console over an engine on virtual time, for a browser to visit on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from mimetypes import guess_type
from pathlib import Path

import httpx

from carlos.control import console
from carlos.control.api.application import add_routes, create_api
from carlos.control.api.guard import NamingClients
from carlos.control.operations.console import new_link
from carlos.server.front import _WithConsole
from tests.support.world import World

STATIC = Path(console.__file__).with_name("static")


class _InThread:
    """Runs an object's methods on one thread, as Playwright has an event loop on the test's."""

    def __init__(self, thread, target):
        self._thread, self._target = thread, target

    def __getattr__(self, name):
        if not callable(found := getattr(self._target, name)):
            return found
        return lambda *given, **named: self._thread.submit(found, *given, **named).result()


class Site:
    """Time passes only while a request waits for something, or when the test advances it."""

    def __init__(self, directory, **settings):
        self._thread = ThreadPoolExecutor(1)
        self._world = self._thread.submit(World, directory, **settings).result()
        self.world = _InThread(self._thread, self._world)
        self._connect()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site, self.is_up = self, True
        self.console = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def link(self):
        return self.console + new_link(self._world.box, self._world.caller).path

    def call(self, function):
        return self._thread.submit(function, self._world).result()

    def restart(self):
        self.call(lambda world: (world.stop(), world.start(), self._connect()))

    def close(self):
        self.is_up = False
        self._server.shutdown()
        self._server.server_close()
        self.world.run(self._api.state.operations.cancel())
        self.world.close()
        self._thread.shutdown()

    def answer(self, request):
        async def send():
            response = await self._transport.handle_async_request(request)
            return response.status_code, response.headers.multi_items(), await response.aread()

        return self.world.run(send())

    def _connect(self):
        self._api = create_api(self._world.box)
        add_routes(self._api)
        self._api.add_middleware(_WithConsole, self._world.box)
        self._transport = httpx.ASGITransport(NamingClients(self._api, []))


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        site, sent = self.server.site, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if not site.is_up:
            return
        if self.path.startswith("/console/static/"):  # its threads would let virtual time run away
            path = STATIC / Path(self.path).name
            status, headers, body = 200, [("Content-Type", guess_type(path)[0])], path.read_bytes()
        else:
            url, given = site.console + self.path, self.headers.items()
            request = httpx.Request(self.command, url, headers=given, content=sent)
            status, headers, body = site.answer(request)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = respond

    def log_message(self, *_):
        pass
