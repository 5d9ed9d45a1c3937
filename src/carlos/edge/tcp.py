"""What only the kernel knows about a TCP connection, or can do to it."""

import fcntl
import socket
import struct
import sys
import termios

from carlos.base.http.channel import Channel
from carlos.edge.limits import EdgeLimits


def detect_vanished_peers(listener: socket.socket, limits: EdgeLimits) -> None:
    """Turn on TCP keepalive, which accepted connections inherit from their listener."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, limits.keepalive_idle)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, limits.keepalive_interval)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, limits.keepalive_probes)


def undelivered(channel: Channel) -> int:
    """Bytes written that the peer has not acknowledged.

    The transport's buffer alone will not do: the kernel holds megabytes, and takes more so rarely
    that a slow reader would look like one that has stopped.
    """
    if channel.fileno() < 0:
        return 0
    in_kernel = fcntl.ioctl(channel.fileno(), termios.TIOCOUTQ, bytes(4))
    return int.from_bytes(in_kernel, sys.byteorder) + channel.transport.get_write_buffer_size()


def reset(channel: Channel) -> None:
    """Close so that the peer sees an error, and not an orderly end."""
    if channel.fileno() >= 0:
        sock = channel.transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    channel.transport.abort()
