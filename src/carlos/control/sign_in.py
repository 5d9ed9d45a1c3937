"""Signing in: API tokens, the console's short-lived keys, and slowing down repeated failures."""

import asyncio
import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from hmac import compare_digest
from typing import Generic, TypeVar

from carlos.base.clock import Clock
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Catalog, Stored, follow, load
from carlos.model.errors import Unauthorized
from carlos.model.records import Token
from carlos.model.times import MINUTE

BOXS_OWN = Token(id="box", created_at=0, name="box/operator-token", scope="operator", account_id="")
T = TypeVar("T")
_MOST_PASSES = 100  # for each holder, so that none can push out another's
FREE_FAILURES = 5
LONGEST_PAUSE = 2.0  # short of any client's timeout, so that it still learns of its 401
FORGOTTEN_AFTER = 10 * MINUTE
_MOST_CLIENTS = 10_000


class Keyring:
    """The tokens that open the box. Only their hashes are stored."""

    def __init__(self, catalog: Catalog, operator_token: str, clock: Clock) -> None:
        self._catalog = catalog
        self._clock = clock
        self._operators = _digest(operator_token)
        self._revoked: set[str] = set()
        self._requests: dict[asyncio.Task[object], str] = {}

    async def find(self, secret: str) -> Token | None:
        if compare_digest(digest := _digest(secret), self._operators):
            return BOXS_OWN
        stored = await load(self._catalog, keys.token(digest), Token)
        return stored.record if stored and not self.is_revoked(stored.record) else None

    async def add(self, token: Token) -> str:
        secret = f"carlos_{secrets.token_urlsafe(32)}"  # the prefix is for scanners of leaks
        await self._catalog.commit(puts={keys.token(_digest(secret)): token})
        return secret

    async def revoke(self, stored: Stored[Token]) -> None:
        await self._catalog.commit(deletes=[stored.key])
        self._cut_off(stored.record.id)

    async def heed_other_boxes(self) -> None:
        ids: dict[str, str] = {}
        async for changes in follow(self._catalog, keys.token()):
            for change in changes:
                if change.value:
                    ids[change.key] = Stored.of(change, Token).record.id
                elif (token_id := ids.pop(change.key, None)) and token_id not in self._revoked:
                    self._cut_off(token_id)

    def _cut_off(self, revoked: str) -> None:
        self._revoked.add(revoked)
        for task, token_id in self._requests.items():
            if token_id == revoked and task is not asyncio.current_task():
                task.cancel()

    def is_revoked(self, token: Token) -> bool:
        """Whether a token that `find` returned has been revoked since, or has expired."""
        return token.id in self._revoked or token.has_expired(self._clock.utc())

    def cause_of(self, error: BaseException, token: Token) -> BaseException:
        """Why a request has ended, as one that is cut off sees only a cancellation."""
        if self.is_revoked(token):
            return Unauthorized("the token was revoked, or has expired")
        return error

    @contextmanager
    def until_revoked(self, token: Token) -> Iterator[None]:
        """Cancel this task if the token is revoked, so that no stream outlasts its token."""
        task = asyncio.current_task()
        assert task is not None
        self._requests[task] = token.id
        left, expiry = token.expires_at and token.expires_at - self._clock.utc(), None
        if left is not None:
            expiry = asyncio.get_running_loop().call_later(left, self._cut_off, token.id)
        try:
            yield
        finally:
            if expiry:
                expiry.cancel()
            del self._requests[task]


def _digest(secret: str) -> str:
    """Hash a token. It has 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(secret.encode()).hexdigest()


@dataclass
class Passes(Generic[T]):
    """Random keys that each stand for a value until they expire. A restart forgets them."""

    clock: Clock
    lifetime: float
    _held: dict[str, tuple[float, T]] = field(default_factory=dict)
    _issued: dict[str, list[str]] = field(default_factory=dict)

    def issue(self, value: T, holder: str) -> str:
        theirs = self._issued.setdefault(holder, [])
        if len(theirs) >= _MOST_PASSES:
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


class Throttle:
    """Slows the answers to a client that keeps failing. Its good requests are never held up."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, float]] = {}  # the least recent first

    def pause_after_failure(self, client: str, now: float) -> float:
        count, last = self._failures.pop(client, (0, now))
        count = count + 1 if now - last < FORGOTTEN_AFTER else 1
        if len(self._failures) >= _MOST_CLIENTS:
            del self._failures[next(iter(self._failures))]
        self._failures[client] = count, now
        excess = count - FREE_FAILURES
        return min(LONGEST_PAUSE, 0.125 * 2.0 ** min(excess, 10)) if excess > 0 else 0
