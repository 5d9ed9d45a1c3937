"""The catalog of a fleet, in etcd."""

import asyncio
import logging
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from carlos.base.tasks import Tasks, first_of, shielded
from carlos.db.catalog.gateway import REPEATED, ROOT, Etcd, EtcdDown, EtcdRefused, Gateway, Json
from carlos.db.catalog.history import History
from carlos.db.catalog.interface import Change, Entry, Page, writes_of
from carlos.model.errors import CarlosError, Unavailable
from carlos.model.records import Record
from carlos.model.times import MINUTE

log = logging.getLogger(__name__)

HISTORY_KEPT = 5 * MINUTE


class Fenced(Unavailable):
    def __init__(self) -> None:
        super().__init__("this box has lost its lease", "it rejoins the fleet by itself")


class EtcdCatalog:
    def __init__(self, gateway: Gateway, history: int) -> None:
        self.gateway = gateway
        self.fence: dict[str, int] = {}  # conditions of every commit
        self.compaction_refused: str | None = None  # what the operator is told, while it lasts
        self._history = History(history)
        self.heard = 0  # the revision up to which the history is complete
        self._lock = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, etcd: Etcd, *, history: int = 16_384, kept: float = HISTORY_KEPT
    ) -> AsyncIterator["EtcdCatalog"]:
        catalog, tasks = cls(Gateway(etcd), history), Tasks()
        try:
            await catalog._start_over()
            tasks.spawn(catalog._follow(), "watching etcd")
            tasks.spawn(catalog._compact(kept), "compacting etcd")
            yield catalog
        finally:
            await tasks.cancel()
            await catalog.gateway.close()

    async def get(self, key: str) -> Entry | None:
        return _only(await self.gateway.call("kv/range", {"key": _encoded(key)}))

    async def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        """Read up to MAX_OPERATIONS keys as of one moment."""
        return _found(await self.gateway.call("kv/txn", {"success": _gets(keys)}))

    async def page(self, prefix: str, *, after: str = "", limit: int = 1000) -> Page:
        request = _range(max(prefix, f"{after}\0" if after else ""), prefix) | {"limit": limit}
        answer = await self.gateway.call("kv/range", request)
        entries = list(map(_entry, answer.get("kvs", ())))
        return Page(entries, answer.get("more", False), int(answer["header"]["revision"]))

    async def commit(
        self,
        *,
        conditions: Mapping[str, int] = {},
        puts: Mapping[str, Record] = {},
        deletes: Sequence[str] = (),
        leases: Mapping[str, int] = {},
    ) -> bool:
        """Commit as any catalog does. A key in `leases` is deleted when its lease ends."""
        writes = writes_of(conditions, puts, deletes)
        return await shielded(self._commit(conditions, writes, leases))

    async def watch(self, prefix: str, after: int) -> list[Change]:
        return await self._history.watch(prefix, after)

    async def _commit(
        self,
        conditions: Mapping[str, int],
        writes: dict[str, str | None],
        leases: Mapping[str, int],
    ) -> bool:
        witness = [key for key, value in writes.items() if value is not None][:1]
        request = {
            "compare": [
                {"key": _encoded(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
                for key, revision in {**conditions, **self.fence}.items()
            ],
            "success": [_write(key, value, leases.get(key, 0)) for key, value in writes.items()],
            "failure": _gets([*self.fence, *witness]),
        }
        async with self._lock:  # as on one box, commits apply in the order of their calls
            answer = await self.gateway.call("kv/txn", request)
        if answer.get("succeeded"):
            return True
        now = {entry.key: entry for entry in _found(answer) if entry}
        if any(key not in now or now[key].revision != held for key, held in self.fence.items()):
            raise Fenced
        # An attempt that timed out may have committed, and so have broken its own conditions.
        return answer[REPEATED] and any(k in now and now[k].value == writes[k] for k in witness)

    async def _start_over(self) -> None:
        self.heard = (await self.page("", limit=1)).revision
        self._history.begin_after(self.heard)

    async def _follow(self) -> NoReturn:
        while True:
            with suppress(CarlosError):
                await first_of(self._listen(), self.gateway.turned_away.wait())
            await asyncio.sleep(0.1)
            with suppress(CarlosError):
                await self.get("")  # which finds a member that answers, and signs in again

    async def _listen(self) -> None:
        watch = _range("", "") | {"start_revision": self.heard + 1}
        async for news in self.gateway.stream("watch", {"create_request": watch}):
            if "compact_revision" in news:
                return await self._start_over()
            if news.get("canceled"):
                raise EtcdDown(news.get("cancel_reason", ""))
            if changes := list(map(_change, news.get("events", ()))):
                self._history.remember(changes)
                self.heard = changes[-1].revision
        return None

    async def _compact(self, kept: float) -> NoReturn:
        """Keep compacting etcd's history.

        Otherwise etcd keeps every old value, and at its quota even leases fail.
        """
        older, newer = 1, self.heard  # the first call removes nothing, but shows a refusal
        while True:
            with suppress(EtcdDown, Fenced):
                self.compaction_refused = await self._compact_to(older)
            if self.compaction_refused:
                log.error("%s", self.compaction_refused)
            await asyncio.sleep(kept)
            older, newer = newer, self.heard

    async def _compact_to(self, revision: int) -> str | None:
        """Compact up to a revision. Returns etcd's refusal in words, if it refuses."""
        try:
            await self.gateway.call("kv/compaction", {"revision": revision})
        except EtcdRefused as refusal:
            if "has been compacted" not in refusal.message:  # by another box
                return (
                    f"etcd's history cannot be compacted, and will grow until it stops the fleet: "
                    f"{refusal.message}; the user in CARLOS_ETCD_USER needs etcd's root role"
                )
        return None


def _encoded(key: str) -> str:
    return _base64((ROOT + key).encode())


def _base64(content: bytes) -> str:
    return b64encode(content).decode()


def _range(start: str, prefix: str) -> Json:
    return {"key": _encoded(start), "range_end": _base64((ROOT + prefix).encode() + b"\xff")}


def _gets(keys: Sequence[str]) -> list[Json]:
    return [{"request_range": {"key": _encoded(key)}} for key in keys]


def _write(key: str, value: str | None, lease: int) -> Json:
    if value is None:
        return {"request_delete_range": {"key": _encoded(key)}}
    return {"request_put": {"key": _encoded(key), "value": _base64(value.encode()), "lease": lease}}


def _entry(pair: Json) -> Entry:
    key, value = (b64decode(pair.get(part, "")).decode() for part in ("key", "value"))
    return Entry(key.removeprefix(ROOT), value, int(pair["mod_revision"]))


def _only(answer: Json) -> Entry | None:
    return _entry(answer["kvs"][0]) if "kvs" in answer else None


def _found(answer: Json) -> list[Entry | None]:
    return [_only(each["response_range"]) for each in answer.get("responses", ())]


def _change(event: Json) -> Change:
    key, value, revision = _entry(event["kv"])
    return Change(key, None if event.get("type") == "DELETE" else value, revision)
