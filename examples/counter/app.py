#!/usr/bin/env python3
"""Counts its visits and ticks in its own database, with the standard library alone.

carlos deploy examples/counter/app.py --app counter
carlos schedule set --name count --path /tick --every 1h
"""

import argparse
import hmac
import os
import sqlite3
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer


def query(sql: str, *parameters: object) -> list[tuple[int, ...]]:
    with closing(sqlite3.connect(os.environ["CARLOS_DB"])) as db, db:
        return db.execute(sql, parameters).fetchall()


class Counter(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if self.path != "/":
            return self.reply(404, "not found")
        if not self.headers.get("User-Agent", "").startswith("carlos-probe/"):
            query("INSERT INTO visits DEFAULT VALUES")
        [(visits, ticks)] = query("SELECT (SELECT count(*) FROM visits), count(*) FROM ticks")
        return self.reply(200, f"visits: {visits}, ticks: {ticks}")

    def do_POST(self) -> None:
        self.close_connection = True  # any body is left unread
        # Anyone can reach this path. Only the token proves that a request is a tick.
        expected = f"Bearer {os.environ['CARLOS_ADMIN_TOKEN']}"
        if not hmac.compare_digest(
            self.headers.get("Authorization", "").encode(), expected.encode()
        ):
            return self.reply(401, "not a tick")
        if self.path != "/tick":
            return self.reply(404, "not found")
        # A tick can be delivered twice, and then carries the same instant.
        query("INSERT OR IGNORE INTO ticks VALUES (?)", self.headers["X-Carlos-Schedule-At"])
        return self.reply(200, "counted")

    def reply(self, status: int, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def address_string(self) -> str:
        return "box"  # a unix socket's peer has no address


class Server(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--socket", required=True)
    parser.add_argument("--db", required=True, help="the same as $CARLOS_DB")
    socket = parser.parse_args().socket
    query("CREATE TABLE IF NOT EXISTS visits (at INTEGER DEFAULT CURRENT_TIMESTAMP)")
    query("CREATE TABLE IF NOT EXISTS ticks (at INTEGER PRIMARY KEY)")
    Server(socket, Counter).serve_forever()
