"""Holds, by which an app says that work goes on after its response."""

import asyncio
from dataclasses import dataclass
from functools import partial

from carlos.base.clock import Clock
from carlos.db.journal.journal import EventKind
from carlos.engine.app_process import AppProcess, OpenRequest
from carlos.engine.instance import Instance
from carlos.model.errors import Conflict, TooMany
from carlos.model.lifecycle import HOLD
from carlos.model.times import MINUTE
from carlos.runtime.control_socket import HoldKey

MOST_HOLDS = 1000
_RECORDED_EVERY = 10 * MINUTE  # so that the history shows a long hold before it ends


@dataclass
class _Hold:
    request: OpenRequest
    recorded_until: float
    expiry: asyncio.TimerHandle


class Holds:
    """The holds of one instance in one awake period. Each is a request that stays open."""

    def __init__(self, instance: Instance, clock: Clock) -> None:
        self._instance = instance
        self._clock = clock
        self._holds: dict[HoldKey, _Hold] = {}

    def take(self, key: HoldKey, seconds: float) -> None:
        later = partial(asyncio.get_running_loop().call_later, seconds, self._end, key, "ran out")
        if hold := self._holds.get(key):
            hold.expiry.cancel()
            hold.expiry = later()
            if self._clock.monotonic() - hold.recorded_until >= _RECORDED_EVERY:
                self._record(key, hold, "goes on")
            return
        if len(self._holds) >= MOST_HOLDS:
            raise TooMany(f"{MOST_HOLDS} holds are already open")
        app, activity = self._process_of(key), self._instance.activity
        activity.holds += (key.name,)
        request = self._instance.open_request(app, HOLD)
        request.on_cut = partial(self._end, key, "ended with its process")
        self._holds[key] = _Hold(request, self._clock.monotonic(), later())

    def let_go(self, key: HoldKey) -> None:
        self._end(key, "ended")

    def _end(self, key: HoldKey, ending: str) -> None:
        if hold := self._holds.pop(key, None):
            hold.expiry.cancel()
            self._instance.activity.holds = tuple(other.name for other in self._holds)
            self._instance.leave_and_sweep(hold.request)
            self._record(key, hold, ending)

    def _process_of(self, key: HoldKey) -> AppProcess:
        """During a deploy there are two. A caller that names neither means the one that serves."""
        living = [app for app in self._instance.processes.values() if app.takes_holds]
        own = [app for app in living if str(app.server.place.socket) == key.socket]
        chosen = (
            own
            if key.socket
            else [app for app in living if app is self._instance.serving] or living
        )
        if not chosen:
            raise Conflict("the app's process is not running, so there is nothing to hold awake")
        return chosen[-1]

    def _record(self, key: HoldKey, hold: _Hold, ending: str) -> None:
        began, hold.recorded_until = hold.recorded_until, self._clock.monotonic()
        seconds = hold.recorded_until - began
        self._instance.log(EventKind.HOLD, name=key.name, ending=ending, seconds=seconds)
