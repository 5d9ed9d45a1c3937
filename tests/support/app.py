"""The app that the tests deploy. It notes what happens to it in a file that they read.

A request's query steers it: `gate=NAME` waits until the test opens that gate, `takes=SECONDS`
waits so long, `keep=NAME` writes its body to that file, and `status=N` picks the answer.
"""

import base64
import hashlib
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qsl, urlsplit

CONFIG = {}


def pid():
    """As the test knows it. See pids.py."""
    if "pid" not in CONFIG:
        shared = os.open(Path(CONFIG["events"]).parent, os.O_PATH)
        with socket.socket(socket.AF_UNIX) as teller:
            teller.connect(f"/proc/self/fd/{shared}/pids")
            CONFIG["pid"] = int(teller.recv(16))
        os.close(shared)
    return CONFIG["pid"]


def note(kind, **details):
    who = {"pid": pid(), "host": os.environ["CARLOS_HOST"], "version": CONFIG.get("version")}
    with Path(CONFIG["events"]).open("a") as events:
        events.write(json.dumps({"kind": kind, "time": time.time(), **who, **details}) + "\n")


def is_open(gate):
    return Path(CONFIG["events"]).with_name(f"gate-{gate}").exists()


def wait_at(gate):
    deadline = time.monotonic() + 120
    while gate and not is_open(gate) and time.monotonic() < deadline:
        time.sleep(0.01)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        self.query = dict(parse_qsl(urlsplit(self.path).query))
        route = urlsplit(self.path).path.strip("/").replace("/", "_").replace("-", "_")
        headers = {name.lower(): value for name, value in self.headers.items()}
        probe = headers.get("user-agent", "").startswith("carlos-probe")
        kind = "probe" if probe else "tick" if "x-carlos-schedule" in headers else "request"
        if route == "upload":
            note("uploading")
        self.body = self.read_body()
        digest = hashlib.sha256(self.body).hexdigest()
        note(kind, method=self.command, target=self.path, headers=headers, sha256=digest)
        wait_at(self.query.get("gate"))
        time.sleep(float(self.query.get("takes", 0)))
        if name := self.query.get("keep"):
            Path(os.environ["CARLOS_DATA_DIR"], name).write_bytes(self.body)
        getattr(self, f"on_{route}", self.describe)()
        note(f"{kind} done", target=self.path)

    do_GET = do_POST = respond

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, value, headers=()):
        body = json.dumps(value).encode()
        self.send_response(int(self.query.get("status", 200)))
        for name, header in [("Content-Length", len(body)), *headers]:
            self.send_header(name, header)
        self.end_headers()
        self.wfile.write(body)

    def describe(self):
        self.reply(
            {"pid": pid(), "version": CONFIG.get("version"), "target": self.path},
            [("Location", "/login")],
        )

    def on_env(self):
        self.reply({"env": dict(os.environ), "argv": sys.argv[1:], "cwd": str(Path.cwd())})

    def on_cookies(self):
        self.reply(None, [("Set-Cookie", cookie) for cookie in CONFIG["cookies"]])

    def on_sql(self):
        with closing(sqlite3.connect(os.environ["CARLOS_DB"])) as db, db:
            rows = db.execute(self.body.decode()).fetchall()
        self.reply(rows)

    def on_python(self):
        """Runs the body in the data directory, and answers with what that prints."""
        command, directory = [sys.executable, "-S", "-"], os.environ["CARLOS_DATA_DIR"]
        self.reply(subprocess.check_output(command, input=self.body, cwd=directory).decode())

    def on_say(self):
        for _ in range(int(self.query.get("times", 1))):
            print(self.body.decode())
        self.reply(None)

    def on_greed(self):
        self.reply(None)
        if self.query["for"] == "memory":
            subprocess.run([sys.executable, "-Sc", "b'x' * 2**28"])
        else:
            with suppress(RuntimeError):
                for _ in range(100):
                    threading.Thread(target=time.sleep, args=(60,)).start()

    def on_listen(self):
        """On unix sockets of its own, in its data and in its $TMPDIR."""
        for place in ("CARLOS_DATA_DIR", "TMPDIR"):
            path = f"/proc/self/fd/{os.open(os.environ[place], os.O_PATH)}/s"
            socket.create_server(path, family=socket.AF_UNIX).detach()
        self.reply(None)

    def on_crash(self):
        print("about to crash")
        os._exit(3)

    def on_api_next_due(self):
        self.reply({"due": CONFIG.get("next_due", 0)})

    def on_children(self):
        """Three that a signal to the first process, or to its group, would each miss."""
        sleep = ["/bin/sleep", "300"]
        stripped = subprocess.Popen(sleep, env={})
        both = subprocess.Popen(sleep, env={}, start_new_session=True)
        orphan = subprocess.check_output("setsid sleep 300 >/dev/null 2>&1 & echo $!", shell=True)
        self.reply([stripped.pid, both.pid, int(orphan)])

    def on_stream(self):
        """Line N is sent once gate N is open."""
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for number in range(int(self.query["lines"])):
            wait_at(f"line-{number}")
            if name := self.query.get("keep"):
                Path(os.environ["CARLOS_DATA_DIR"], name).write_text(str(number))
            self.wfile.write(b"2\r\n%d\n\r\n" % number)
        self.wfile.write(b"0\r\n\r\n")

    def on_ws(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.send_header("Sec-WebSocket-Accept", accept)
        self.end_headers()
        self.close_connection = True
        while head := self.rfile.read(6):  # short frames only
            masked = self.rfile.read(head[1] & 0x7F)
            payload = bytes(byte ^ head[2 + i % 4] for i, byte in enumerate(masked))
            self.wfile.write(bytes([head[0], len(payload)]) + payload)
            if head[0] & 0x0F == 8:
                break

    def log_message(self, *_):
        pass


class Server(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


def stop(role):
    note(f"{role} stopping")
    wait_at(CONFIG.get("stop_gate"))
    note(f"{role} stopped", uptime=time.clock_gettime(time.CLOCK_BOOTTIME))
    os._exit(0)


def sidecar():
    signal.signal(signal.SIGTERM, lambda *_: stop("sidecar"))
    address = urlsplit(os.environ["CARLOS_URL"])
    connection = socket.create_connection(("127.0.0.1", address.port))
    connection.sendall(
        f"GET /ws HTTP/1.1\r\nHost: {address.netloc}\r\nX-Carlos-Sidecar: 1\r\n"
        "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a2V5\r\n\r\n".encode()
    )
    note("sidecar", answer=connection.recv(4096).split()[1].decode())
    connection.recv(1)
    note("sidecar cut off")
    threading.Event().wait(120)


def web():
    signal.signal(signal.SIGTERM, lambda *_: stop("web"))
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    born = ticks / os.sysconf("SC_CLK_TCK")
    note("start", born=born, control=Path(os.environ["CARLOS_CONTROL_SOCKET"]).is_socket())
    if CONFIG.get("broken") and not is_open("mended"):
        print("cannot find the flux capacitor \x1b[2J", file=sys.stderr)
        sys.exit(7)
    wait_at(CONFIG.get("start_gate"))
    time.sleep(CONFIG.get("start_takes", 0))
    if interface := CONFIG.get("interface"):
        port = int(CONFIG.get("port") or os.environ["PORT"])
        server = ThreadingHTTPServer((interface, port), Handler)
    else:
        server = Server(os.environ["CARLOS_SOCKET"], Handler)
    note("listening")
    server.serve_forever(0.05)


if __name__ == "__main__":
    sidecar() if sys.argv[1:] == ["sidecar", "run"] else web()
