"""A stretch of network between two loopback ports, which a test can cut."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self._to = "127.0.0.1", port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.carries = True  # otherwise bytes vanish, as they do behind a firewall
        self.carries_back = True
        self.flowing = threading.Event()  # while this is clear, bytes are held and not lost
        self.flowing.set()
        self.delay = 0  # seconds, before each piece
        self.last_words = None  # it carries these, and from then on nothing
        self.answers = {}  # for these bytes, a reply of its own that ends the connection
        self.cuts = 0  # it ends so many connections, each once it has carried 100 kB back
        self.seen = bytearray()
        self._ends = []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self):
        """Ends every connection, and each new one at once."""
        self._to = None
        for end in self._ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                near = self._listener.accept()[0]
                if self._to is None:
                    near.close()
                    continue
                far = socket.create_connection(self._to)
                self._ends += near, far
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, is_back):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        carried = 0
        with source, suppress(OSError):
            while data := source.recv(65536):
                self.flowing.wait()
                time.sleep(self.delay)
                carried += len(data)
                if is_back and self.cuts and carried > 100_000:
                    self.cuts -= 1
                    break
                if not (self.carries and (self.carries_back or not is_back)):
                    while source.recv(65536):  # a stream with a hole in it is of no more use
                        pass
                    break
                if reply := next((r for key, r in self.answers.items() if key in data), None):
                    source.sendall(reply)
                    source.shutdown(socket.SHUT_WR)
                    while source.recv(65536):
                        pass
                    break
                self.seen += data[: 2**20 - len(self.seen)]
                if self.last_words and self.last_words in data:
                    self.carries, self.last_words = False, None
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
