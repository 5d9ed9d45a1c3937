import random
import socket
from contextlib import suppress

_claims = []


def free_port():
    """Below the apps' range and the kernel's, and claimed from the tests that run beside these."""
    while True:
        address = "127.0.0.1", random.randrange(10_000, 20_000)
        with (
            suppress(OSError),
            socket.socket() as tcp,
            socket.socket(type=socket.SOCK_DGRAM) as udp,
        ):
            _claims.append(claim := socket.socket(socket.AF_UNIX))
            claim.bind(f"\0carlos-test-port-{address[1]}")
            tcp.bind(address)
            udp.bind(address)
            return address[1]
