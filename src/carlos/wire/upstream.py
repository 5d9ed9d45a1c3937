"""An app's address, and the keep-alive connections that wait there for another request.

An app may close an idle connection just as a request sets out on it. A repeatable request is then
sent again. Any other would be lost, so it only gets a connection that was used a moment ago, from
an app that has been seen to keep its connections open and never to drop one in a hurry.
"""

import asyncio
import select
from time import monotonic

from carlos.wire.link import Address, Link, Tls, dial

MAX_IDLE_LINKS = 256


class Upstream:
    def __init__(
        self,
        address: Address,
        *,
        tls: Tls | None = None,
        keeps_alive: bool = False,
        backlog_wait: float = 30.0,
        moment: float = 0.5,
        idle_life: float = 4.0,
    ) -> None:
        self._address = address
        self._tls = tls
        self._backlog_wait = backlog_wait
        self._moment = moment
        self._idle_life = idle_life
        self._idle: list[Link] = []  # oldest first
        self._expiry: asyncio.TimerHandle | None = None
        self._keeps_alive = keeps_alive
        self._hasty = False
        self._closed = False

    async def connect(self) -> Link:
        """A new connection. Raises UpstreamError, in which case nothing was sent."""
        return await dial(self._address, self._backlog_wait, self._tls)

    def reuse(self, repeatable: bool) -> Link | None:
        """An idle connection that is safe for such a request, if there is one."""
        if not self._idle:
            return None
        link = self._idle.pop()
        link.on_closed = None
        if link.buffer:  # it spoke out of turn, most likely to say that it is closing
            link.close()
            return None
        if repeatable or self._is_dependable(link):
            return link
        # Not put back: an app that serves one connection at a time would never get to the new one.
        if self._keeps_alive or self._hasty:
            link.close()
        else:
            link.loop.call_later(self._moment, self._end_probation, link)
        return None

    def release(self, link: Link) -> None:
        """Take back a connection whose request and response have both ended."""
        spoiled = link.ended or link.buffer or link.unsent or link.congested
        if spoiled or self._closed or len(self._idle) >= MAX_IDLE_LINKS:
            link.close()
            return
        if link.answers:
            self._keeps_alive = True
        if link.paused:
            link.resume()
        link.answers += 1
        link.idle_since = monotonic()
        link.on_closed = self._discard
        self._idle.append(link)
        if self._expiry is None:
            self._expiry = link.loop.call_later(self._idle_life, self._expire)

    def close(self) -> None:
        """Close the idle connections and keep no more. Those in use are left to finish."""
        self._closed = True
        if self._expiry:
            self._expiry.cancel()
        while self._idle:
            self._idle.pop().close()

    def _is_dependable(self, link: Link) -> bool:
        return (
            self._keeps_alive
            and not self._hasty
            and monotonic() - link.idle_since < self._moment
            and not link.transport.is_closing()
            and not link.poll(select.POLLIN)
        )

    def _end_probation(self, link: Link) -> None:
        """How an app that gets nothing but POSTs shows that it keeps connections open."""
        if not link.ended:
            self._keeps_alive = True
        link.close()

    def _discard(self, link: Link) -> None:
        if monotonic() - link.idle_since < 1.5 * self._moment:
            self._hasty = True
        self._idle.remove(link)
        link.close()

    def _expire(self) -> None:
        self._expiry = None
        while self._idle:
            oldest = self._idle[0]
            life_left = oldest.idle_since + self._idle_life - monotonic()
            if life_left > 0:
                self._expiry = oldest.loop.call_later(life_left, self._expire)
                return
            self._idle.pop(0).close()
