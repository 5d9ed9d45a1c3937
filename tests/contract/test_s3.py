"""The S3 store behind a proxy that has lost its way to it."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from carlos.model.errors import StoreDown
from carlos.storage.store import parse_store

CALLS = {
    "get": lambda store: store.get("a/b"),
    "put": lambda store: store.put("a/b", b""),
    "keys": lambda store: store.keys("a"),
    "delete": lambda store: store.delete(["a/b"]),
}


@pytest.fixture
def answering_404():
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(404)
            self.end_headers()
            self.wfile.write(self.server.body)

        do_GET = do_PUT = do_POST = do_DELETE = answer

    def store(body):
        server.body = body
        keys = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        return parse_store("s3://bucket", keys | {"AWS_ENDPOINT_URL": endpoint})

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield store
        server.shutdown()


@pytest.mark.parametrize("call", CALLS)
def test_a_proxys_404_means_that_the_store_is_down(answering_404, call):
    with pytest.raises(StoreDown, match="proxy"):
        CALLS[call](answering_404(b"404 page not found"))


def test_the_stores_own_404_means_that_the_key_is_absent(answering_404):
    assert answering_404(b"<Error><Code>NoSuchKey</Code></Error>").get("a/b") is None
