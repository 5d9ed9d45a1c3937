"""An npm registry on loopback. It has the packages that `make tools` has locked and cached."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@contextmanager
def npm_registry(tools):
    """Yields its URL."""
    locked = [
        {"name": path.rpartition("node_modules/")[2], **package}
        for lock in tools.glob("projects/*/package-lock.json")
        for path, package in json.loads(lock.read_text())["packages"].items()
        if path
    ]

    def tarball(package):
        return f"/{package['name']}/-/{package['name'].split('/')[-1]}-{package['version']}.tgz"

    def content(path):
        for package in locked:
            if path == tarball(package):
                digest = base64.b64decode(package["integrity"].removeprefix("sha512-")).hex()
                parts = digest[:2], digest[2:4], digest[4:]
                return tools.joinpath("npm/_cacache/content-v2/sha512", *parts).read_bytes()
        versions = {
            one["version"]: one
            | {"dist": {"tarball": url + tarball(one), "integrity": one["integrity"]}}
            for one in locked
            if path == f"/{one['name']}"
        }
        return json.dumps({"name": path[1:], "versions": versions, "dist-tags": {}}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                status, body = 200, content(unquote(self.path))
            except FileNotFoundError:  # one for another platform
                status, body = 404, b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield url
        finally:
            server.shutdown()
