"""Ends connections that are late, stalled or gone.

One timer looks at every connection a few times a second, so that a request sets no timer itself.
"""

import select

from carlos.edge import tcp
from carlos.edge.client import Client
from carlos.edge.limits import EdgeLimits


class Pace:
    """Detects a stalled transfer.

    Waiting uses up a client's time and bytes earn it back, so sending a trickle gains little.
    """

    def __init__(self, limits: EdgeLimits) -> None:
        self._limits = limits
        self._time_left = limits.stall_timeout
        self._moved = 0

    def is_stalled(self, *, waiting: bool, moved: int, elapsed: float) -> bool:
        """Whether the time has run out.

        `moved` is a running total, and `elapsed` the time since the last call.
        """
        earned = (moved - self._moved) / self._limits.min_rate
        self._moved = moved
        full = self._limits.stall_timeout
        self._time_left = min(full, self._time_left + earned - elapsed) if waiting else full
        return self._time_left <= 0


class Watch:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._upload = Pace(client.limits)
        self._download = Pace(client.limits)
        self._written = 0  # both as of the previous check
        self._delivered = 0
        self._silence = 0.0

    def check(self, now: float, elapsed: float) -> None:
        client = self._client
        if now >= client.deadline:
            self._time_out()
        if client.written == self._delivered and client.request is None:
            return  # idle, as most connections are

        delivered = self._delivered
        if delivered != client.written:
            delivered = client.written - tcp.undelivered(client)
        behind = delivered < self._written
        quiet = delivered == self._written == client.written
        self._written, self._delivered = client.written, delivered

        if self._download.is_stalled(waiting=behind, moved=delivered, elapsed=elapsed):
            client.reset()
        elif self._upload.is_stalled(
            waiting=client.uploading, moved=client.received, elapsed=elapsed
        ):
            client.refuse(408, "the request's body took too long to arrive")
        elif (client.ended or client.paused) and not client.closing:
            self._silence = self._silence + elapsed if quiet else 0.0
            self._check_presence()

    def _time_out(self) -> None:
        client = self._client
        if client.closing:
            client.transport.close()
        elif client.buffer:
            client.refuse(408, "the request's headers took too long to arrive")
        else:
            client.hang_up()

    def _check_presence(self) -> None:
        """Check whether the client has left. The loop is not reading its socket, so cannot tell."""
        client = self._client
        events = client.poll(select.POLLRDHUP)
        if events & (select.POLLERR | select.POLLHUP):
            client.reset()
        elif events and not client.responding:
            client.probe()
        elif events and not client.half_closed and self._silence >= client.limits.goodbye_timeout:
            client.reset()
