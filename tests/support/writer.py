"""The soak's app. A PUT commits its number to SQLite before it is acknowledged."""

import os
import socket
import sqlite3
import sys

db = sqlite3.connect(os.environ["CARLOS_DB"], isolation_level=None)
db.execute(f"PRAGMA journal_mode = {os.environ['JOURNAL']}")
db.execute("CREATE TABLE IF NOT EXISTS writes (number INTEGER PRIMARY KEY, padding)")

listener = socket.create_server(sys.argv[2], family=socket.AF_UNIX)
while True:
    with listener.accept()[0] as connection:
        method, target, *_ = (connection.recv(65536) or b"- -").split()
        answer = b"%d" % os.getpid()
        if method == b"PUT":
            db.execute("REPLACE INTO writes VALUES (?, randomblob(2000))", (int(target[1:]),))
        elif target == b"/all":
            answer = str([number for (number,) in db.execute("SELECT number FROM writes")]).encode()
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(answer)
        connection.sendall(head + answer)
