"""Random keys that each stand for a value for a while. A restart forgets them."""

import secrets
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from carlos.system.clock import Clock

T = TypeVar("T")

_MOST = 100  # for each holder, so that none can push out another's


@dataclass
class Passes(Generic[T]):
    clock: Clock
    lifetime: float
    _held: dict[str, tuple[float, T]] = field(default_factory=dict)
    _issued: dict[str, list[str]] = field(default_factory=dict)

    def issue(self, value: T, holder: str) -> str:
        theirs = self._issued.setdefault(holder, [])
        if len(theirs) >= _MOST:
            self._held.pop(theirs.pop(0), None)
        theirs.append(key := secrets.token_urlsafe(18))
        self._held[key] = self.clock.monotonic() + self.lifetime, value
        return key

    def find(self, key: str) -> T | None:
        expiry, value = self._held.get(key, (0, None))
        return value if self.clock.monotonic() < expiry else None

    def take(self, key: str) -> T | None:
        value = self.find(key)
        self._held.pop(key, None)
        return value
