"""A threaded app on SQLite, which keeps its connections alive.

`POST /` commits one row, `GET /` reads the newest, and `PUT /MODE` sets the journal mode. `HEAD`
leaves the database closed, so that a prepared one can be moved into its place.
"""

import os
import sqlite3
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer

lock = threading.Lock()


@cache
def database() -> sqlite3.Connection:
    db = sqlite3.connect(os.environ["CARLOS_DB"], isolation_level=None, check_same_thread=False)
    db.execute("CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY, text)")
    return db


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # so that a response is one write

    def do_HEAD(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_GET(self) -> None:
        if self.headers.get("User-Agent", "").startswith("carlos-probe"):
            self.do_HEAD()
        else:
            self.answer("SELECT * FROM notes ORDER BY id DESC LIMIT 1")

    def do_POST(self) -> None:
        self.answer("INSERT INTO notes (text) VALUES (hex(randomblob(100))) RETURNING id")

    def do_PUT(self) -> None:
        self.answer(f"PRAGMA journal_mode = {'WAL' if self.path == '/WAL' else 'DELETE'}")

    def answer(self, statement: str) -> None:
        with lock:
            body = str(database().execute(statement).fetchall()).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    Server(os.environ["CARLOS_SOCKET"], Handler).serve_forever()
