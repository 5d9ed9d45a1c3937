"""Which tokens open the box. Only their hashes are stored."""

import asyncio
import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from hmac import compare_digest

from carlos.catalog import Catalog, Stored, follow, keys, load
from carlos.core.records import Token

BOXS_OWN = Token(id="box", created_at=0, name="box/operator-token", scope="operator", account_id="")


class Keyring:
    def __init__(self, catalog: Catalog, operator_token: str) -> None:
        self._catalog = catalog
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
        """Of one that `find` has returned."""
        return token.id in self._revoked

    @contextmanager
    def until_revoked(self, token: Token) -> Iterator[None]:
        """Revoking it cancels this task, so that no stream outlasts its token."""
        task = asyncio.current_task()
        assert task is not None
        self._requests[task] = token.id
        try:
            yield
        finally:
            del self._requests[task]


def _digest(secret: str) -> str:
    """A token has 256 random bits, so a fast hash will do."""
    return hashlib.sha256(secret.encode()).hexdigest()
