import random
import socket


def free_port():
    """Below the apps' range and the kernel's, so that nothing else takes it meanwhile."""
    while True:
        with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
            try:
                tcp.bind(address := ("127.0.0.1", random.randrange(10_000, 20_000)))
                udp.bind(address)
            except OSError:
                continue
            return address[1]
