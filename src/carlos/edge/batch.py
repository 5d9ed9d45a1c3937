"""Sends the small messages of one turn of the loop together, at the start of the next.

This makes as many system calls as before. But making them together, and not between stretches of
Python, leaves the processor's caches warm, so a busy edge is markedly faster.
"""

from carlos.base.http.channel import Channel

_SMALL = 16 * 1024  # anything larger is written at once, so that back-pressure applies at once


class Batch:
    def __init__(self) -> None:
        self._channels: list[Channel] = []

    def write(self, channel: Channel, data: bytes) -> None:
        if len(data) > _SMALL:
            channel.write(data)
            return
        if not self._channels:
            channel.loop.call_soon(self._flush)
        self._channels.append(channel)
        channel.unsent += data

    def _flush(self) -> None:
        channels, self._channels = self._channels, []
        for channel in channels:
            channel.flush()
