"""Has Litestream ship an awake instance's database, from the first write of its wake.

Each has a Litestream of its own, confined like its app: that could make the database a link.
The status names a replica only once it is whole, and only while no stored snapshot is newer.
"""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from carlos.core.durations import back_off
from carlos.core.errors import CarlosError
from carlos.core.records import Replica
from carlos.journal import EventKind
from carlos.process import Access, Environment, Launch
from carlos.snapshots import note_replica, prefix_of
from carlos.storage.holding import Holding, Services, Shipping
from carlos.system import files
from carlos.system.helpers import Lane
from carlos.system.tasks import cancel, first_of
from carlos.wire import Upstream, UpstreamError, fetch

_LOOK_EVERY = 0.25
_CONFIRM_EVERY = 1
_PATIENCE = 2  # of a stop or an upload, for Litestream to catch up
_NO_TIME_LIMIT = 24 * 3600  # Litestream abandons an upload that outlasts the request

Stamp = list[tuple[int, int]]


class Shipper:
    def __init__(
        self, services: Services, shipping: Shipping, holding: Holding, *, is_behind: bool
    ) -> None:
        self._services = services
        self._shipping = shipping
        self._holding = holding
        self._database = holding.local.paths.database
        self._shipped = None if is_behind else self._stamp()
        self._socket = shipping.sockets / "litestream" / holding.record.id / "control.sock"
        self.name: str | None = None  # of the replica that is being written
        self._noticed_at = holding.left_unshipped if is_behind else None  # something to ship
        self.problem: str | None = None
        self._task = asyncio.create_task(self._run())

    @property
    def behind_since(self) -> float | None:
        """Counts a write made since the last look too, so that None can be relied on."""
        return self._noticed_at or (self._services.clock.utc() if self._has_news() else None)

    async def catch_up(self) -> bool:
        """Whether the replica that the status names has every write made so far."""
        if not self._is_named():
            return False
        with suppress(CarlosError, TimeoutError):
            await asyncio.wait_for(self._sync(), _PATIENCE)
            return True
        return False

    async def overtake(self, number: int) -> None:
        """Catch up, and note that the replica is then no older than the snapshots up to this."""
        holding = self._holding
        if not self.problem and await self.catch_up() and (replica := holding.status.replica):
            with suppress(CarlosError):
                await holding.update(replica=replica.but(after=max(number, replica.after)))

    async def stop(self) -> None:
        """The app has gone."""
        try:
            # A capture that is still under way may have read the database before its last write.
            await self.overtake(max(self._holding.being_taken, await self._holding.last_number()))
            self._holding.left_unshipped = self.behind_since
            self._holding.is_shipped = self._holding.left_unshipped is None
        finally:
            await cancel(self._task)

    async def _run(self) -> NoReturn:
        while self._holding.migrating or self._stamp() == self._shipped:
            await asyncio.sleep(_LOOK_EVERY)
        failures = 0
        while True:
            self._noticed_at = self._noticed_at or self._services.clock.utc()
            try:
                await self._ship()
            except (CarlosError, OSError) as error:
                self._complain(error)
            failures += 1
            await asyncio.sleep(back_off(failures))

    async def _ship(self) -> NoReturn:
        """Into a new replica, until Litestream dies."""
        holding, litestream = self._holding, self._shipping.litestream
        name = holding.new_replica_name()
        with self._services.workspace() as work:
            self._socket.parent.mkdir(parents=True, exist_ok=True)
            prefix = prefix_of(holding.series, name)
            own = [self._database.parent, work, self._socket.parent]
            trusted = map(Path, filter(None, [litestream.environment.get("SSL_CERT_FILE")]))
            process = self._shipping.launcher.launch(
                Launch(
                    litestream.command("replicate", work, self._database, prefix, self._socket),
                    work,
                    Environment(litestream.environment, [*litestream.keys.values()]),
                    lambda _: None,
                    Access([litestream.program, *trusted], own, own),
                    is_limited=False,
                )
            )
            try:
                self.name = name
                await first_of(self._keep_confirming(name), asyncio.shield(process.exited))
                last_line = process.last_output().rpartition("\n")[2][:200]
                raise CarlosError(f"Litestream {process.ending()}: {last_line}")
            finally:
                self.name = None
                await process.kill()  # its own stop would wait for a store that is down
                files.remove_tree(self._socket.parent)

    async def _keep_confirming(self, name: str) -> NoReturn:
        inode = self._database.lstat().st_ino
        while True:
            if self._database.lstat().st_ino != inode:
                raise CarlosError("the app has put another file in its database's place")
            if self._has_news():
                self._noticed_at = self._noticed_at or self._services.clock.utc()
                try:
                    await (self._sync() if self._is_named() else self._publish(name))
                    if self.problem:
                        self._services.journal.record(
                            self._holding.record,
                            EventKind.DATA,
                            message="its writes reach the store again",
                        )
                    self._noticed_at = self.problem = None
                except UpstreamError:  # it is starting or, if this lasts, the lag shows
                    await asyncio.sleep(0.05)
                    continue
                except CarlosError as error:
                    self._complain(error)
            await asyncio.sleep(_CONFIRM_EVERY)

    async def _publish(self, name: str) -> None:
        holding, run = self._holding, self._services.helpers.run
        about = (await holding.read_label()).about | {"version": holding.version or ""}
        replica = Replica(name=name, after=await holding.last_number(), about=about)
        await self._sync()
        await run(Lane.TRANSFER, note_replica, holding.series, replica)
        if holding.status.number <= replica.after:  # or a newer snapshot was stored meanwhile
            await holding.update(replica=replica)
            await holding.erase_unused_replicas()

    async def _sync(self) -> None:
        stamp = self._stamp()
        wish = {"path": str(self._database), "wait": True, "timeout": _NO_TIME_LIMIT}
        reply = await fetch(
            Upstream(str(self._socket)), "POST", "/sync", {}, json.dumps(wish).encode()
        )
        if reply.status != 200:
            raise CarlosError(
                reply.body.decode(errors="replace").rpartition(": ")[2].strip('"}\n')[:200]
            )
        self._shipped = stamp

    def _complain(self, error: Exception) -> None:
        if not self.problem:
            self._holding.tell(f"its writes are not reaching the store: {error}")
        self.problem = f"its writes are not reaching the store: {error}"

    def _is_named(self) -> bool:
        replica = self._holding.status.replica
        return replica is not None and replica.name == self.name

    def _has_news(self) -> bool:
        awaits_naming = self.name is not None and not self._is_named()
        return awaits_naming or self._stamp() != self._shipped

    def _stamp(self) -> Stamp:
        """It changes with every write. A reader leaves at most an empty log."""
        stamp = []
        for path in (self._database, f"{self._database}-wal"):
            with suppress(OSError):
                if (found := Path(path).lstat()).st_size:
                    stamp.append((found.st_size, found.st_mtime_ns))
        return stamp
