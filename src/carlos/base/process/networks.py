"""The box's end of apps' networks (see `sandbox/network_helper.py`)."""

import asyncio
import logging
import marshal
import os
import re
import shutil
import socket
import subprocess
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from ipaddress import IPv4Network
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from carlos.base.process.programs import command_for
from carlos.base.process.tree import until_readable
from carlos.base.sandbox import netlink
from carlos.base.sandbox.kernel import pidfd_open
from carlos.base.sandbox.network_helper import MOST_SOCKETS, NUMBERS
from carlos.base.tasks import Tasks, cancel, mark_heard
from carlos.model.addresses import Address
from carlos.model.errors import CarlosError
from carlos.model.reach import LOOPBACK, Destination, Reach, reach_of

log = logging.getLogger(__name__)

_ANSWERED_WITHIN = 20
_UNUSED_GATEWAYS_KEPT = 32
_FEWEST_SOCKETS = 4
_BUSY_WITHIN = 0.1  # seconds between two refills
_WATCHED_FOR = 60
_USUAL_PORTS = (32768, 60999)  # from which the kernel picks
_PORTS_BESIDE_THE_BOXS = (61001, 65534)
_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Account(NamedTuple):
    id: str
    is_operator: bool = False


class Helper:
    def __init__(self) -> None:
        """Raises OSError if this machine refuses any part of a network."""
        self._start()
        try:
            [self.users] = self._receive()
        except OSError:
            self._end()
            raise
        self._one_at_a_time = asyncio.Lock()

    async def ask(self, *order: Any, given: Sequence[int] = ()) -> list[int]:
        """Never cancel this, or its answer would pass for the next. Raises OSError."""
        async with self._one_at_a_time:
            if self._process.poll() is not None:
                self._end()
                self._start(self.users)
            socket.send_fds(self._orders, [marshal.dumps(order)], given)
            try:
                async with asyncio.timeout(_ANSWERED_WITHIN):
                    await until_readable(self._orders.fileno())
            except TimeoutError:
                self._end()
                raise OSError("the network helper does not answer") from None
            return self._receive()

    def close(self) -> None:
        self._end()
        os.close(self.users)

    def _start(self, *users: int) -> None:
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = _run("network_helper", passed=users, stdin=theirs.fileno())

    def _receive(self) -> list[int]:
        message, made, flags, _ = socket.recv_fds(self._orders, 1024, MOST_SOCKETS)
        problem = marshal.loads(message) if message else "the network helper has ended"
        if problem or flags & socket.MSG_CTRUNC:
            for descriptor in made:
                os.close(descriptor)
            raise OSError(problem or "the box is out of descriptors")
        for descriptor in made:
            os.set_inheritable(descriptor, False)
        return made

    def _end(self) -> None:
        self._orders.close()
        self._process.kill()
        self._process.wait()


class Gateway:
    """One account's way out. Its slirp4netns ends with the box, and is started again if it dies."""

    def __init__(self, helper: Helper, program: str, reach: Reach) -> None:
        self.rules = list(map(tuple, reach.allowed)), reach.closed
        # If an app has all the box's loopback, ports tell its own listeners from the box's.
        self.shares_loopback = any(
            not port and IPv4Network(network).overlaps(IPv4Network(LOOPBACK))
            for network, port in reach.allowed
        )
        self.in_use: set[int] = set()
        self.spare: Network | None = None  # made ahead, for the next wake
        self._numbers = cycle(NUMBERS)  # one that was just freed may still have its device
        self._helper = helper
        self._program = program
        self._running: asyncio.Task[None] | None = None
        self.namespace = asyncio.create_task(self._make())

    @property
    def has_failed(self) -> bool:
        return self.namespace.done() and self.namespace.exception() is not None

    @property
    def is_unused(self) -> bool:
        return len(self.in_use) == bool(self.spare)

    def lend_number(self) -> int:
        self.in_use.add(number := next(one for one in self._numbers if one not in self.in_use))
        return number

    async def close(self) -> None:
        if self.spare:
            await self.spare.close()
        with suppress(OSError):
            namespace = await self.namespace
            await cancel(self._running)
            os.close(namespace)

    async def _make(self) -> int:
        [namespace] = await self._helper.ask("gateway", *self.rules)
        self._running = asyncio.create_task(self._keep_running(namespace))
        return namespace

    async def _keep_running(self, namespace: int) -> None:
        while True:
            try:
                ending = await self._run_once(namespace)
            except OSError as error:
                ending = str(error)
            log.warning("slirp4netns has ended, and is started again: %s", ending)
            await asyncio.sleep(1)

    async def _run_once(self, namespace: int) -> str:
        until_closed, held = os.pipe()
        try:
            passed = namespace, self._helper.users, until_closed
            with _run("slirp", self._program, passed=passed) as process:
                try:
                    with open(pidfd_open(process.pid), "rb", 0) as handle:  # noqa: PTH123
                        await until_readable(handle.fileno())
                finally:
                    process.kill()
            return f"its status was {process.returncode}"
        finally:
            os.close(until_closed)
            os.close(held)


class Network:
    """The namespace of a group of launches. It is `made` a moment after it is asked for."""

    def __init__(
        self, helper: Helper, gateway: Gateway, adopting: Callable[[], Awaitable[int]] | None = None
    ) -> None:
        """`adopting` gives the pid of a template's child, which can only make its own namespace."""
        self._helper = helper
        self.gateway = gateway
        self._number = gateway.lend_number()
        self._own_ports = set[int]()
        self._picked = _PORTS_BESIDE_THE_BOXS if gateway.shares_loopback else None
        self._listing: socket.socket | None = None
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # sockets, by family
        self._refills: dict[int, asyncio.Task[None]] = {}
        self._batch, self._refilled_at = _FEWEST_SOCKETS, 0.0
        self._asking: set[asyncio.Task[list[int]]] = set()
        self._watching: asyncio.Task[None] | None = None
        self._is_closed = False
        self._namespace = self.made = asyncio.create_task(self._make(adopting))
        self.made.add_done_callback(mark_heard)  # a spare may never be used

    @property
    def has_failed(self) -> bool:
        return self.made.done() and self.made.exception() is not None

    def keep_ports(self, ports: Sequence[int]) -> None:
        """Have these ports lead to its own listeners. It is not `made` until they do."""

        async def keep() -> int:
            namespace = await self._namespace
            await self._keep_ports(ports)
            return namespace

        self.made = asyncio.create_task(keep())

    async def listeners(self) -> list[tuple[str, int]]:
        """Where to reach each listener, but for those whose port the kernel has picked."""
        if self._listing is None or self._is_closed:
            return []
        low, high = self._picked or _USUAL_PORTS
        found = [one for one in netlink.listeners(self._listing) if not low <= one[1] <= high]
        await self._keep_ports([port for _, port in found])
        return sorted((_TO_LOOPBACK.get(host, host), port) for host, port in found)

    def watch_listeners(self, is_running: asyncio.Event) -> None:
        """Have the ports on which a new launch listens lead to it, and not to the box's."""
        if self._picked:
            if self._watching:
                self._watching.cancel()
            self._watching = asyncio.create_task(self._watch(is_running))

    async def new_socket(self, family: int) -> socket.socket:
        """A TCP socket inside the namespace. They come in batches, ahead of need."""
        spare = self._spare[family]
        while not spare:
            await asyncio.shield(self._refill(family))
        if len(spare) <= self._batch // 2:
            self._refill(family)
        return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, spare.pop())

    async def close(self) -> None:
        self._is_closed = True
        await cancel(self._watching)
        await asyncio.wait([self.made, *self._asking, *self._refills.values()])
        for spare in self._spare.values():
            while spare:
                os.close(spare.pop())
        if self._listing:
            self._listing.close()
            os.close(self._namespace.result())
        self.gateway.in_use.discard(self._number)

    async def _make(self, adopting: Callable[[], Awaitable[int]] | None) -> int:
        given = [await self.gateway.namespace]
        if adopting:
            given.append(os.open(f"/proc/{await adopting()}/ns/net", os.O_RDONLY))
        try:
            order = "network", self._number, *self.gateway.rules, self._picked
            namespace, listing = await self._helper.ask(*order, given=given)
        finally:
            for descriptor in given[1:]:
                os.close(descriptor)
        self._listing = socket.socket(fileno=listing)
        return namespace

    async def _keep_ports(self, ports: Sequence[int]) -> None:
        for port in {*ports} - self._own_ports:
            await self._ask("keep_port", port)
            self._own_ports.add(port)

    async def _watch(self, is_running: asyncio.Event) -> None:
        waited = 0.0
        while waited < _WATCHED_FOR:
            await is_running.wait()  # a frozen launch opens no port
            await asyncio.sleep(pause := min(0.1 + waited / 4, 2))
            waited += pause
            with suppress(OSError):
                await self.listeners()

    def _refill(self, family: int) -> asyncio.Task[None]:
        async def refill() -> None:
            now = asyncio.get_running_loop().time()
            batch = self._batch * 2 if now - self._refilled_at < _BUSY_WITHIN else self._batch // 2
            self._batch, self._refilled_at = min(max(batch, _FEWEST_SOCKETS), MOST_SOCKETS), now
            made = await self._ask("sockets", int(family), self._batch)
            self._spare[family] += made

        if family not in self._refills or self._refills[family].done():
            self._refills[family] = task = asyncio.create_task(refill())
            task.add_done_callback(mark_heard)
        return self._refills[family]

    async def _ask(self, *order: object) -> list[int]:
        if self._is_closed:
            raise OSError("its network has been closed")
        task = asyncio.create_task(self._helper.ask(*order, given=[self._namespace.result()]))
        self._asking.add(task)
        task.add_done_callback(self._asking.discard)
        return await asyncio.shield(task)


class Networks:
    def __init__(self, edge: Address, named: Sequence[Destination] = ()) -> None:
        """Raises CarlosError, whose hint says what this machine lacks."""
        self._edge = edge
        self._named = named
        if (program := shutil.which("slirp4netns")) is None:
            raise CarlosError("there is no slirp4netns", "install slirp4netns")
        self._program = program
        try:
            self._helper = Helper()
        except OSError as error:
            needs = "let the box's user open /dev/net/tun, and load the modules tun and veth"
            raise CarlosError(str(error), f"{needs} ({error})") from None
        self.users = self._helper.users
        self._gateways: dict[tuple[str, Reach], Gateway] = {}  # the most recently used last
        self._closing = Tasks()

    def open(
        self, account: Account, adopting: Callable[[], Awaitable[int]] | None = None
    ) -> Network:
        gateway = self._gateway_of(account)
        if (spare := gateway.spare) and not adopting:
            gateway.spare = None
            if not spare.has_failed:
                return spare
            self._closing.spawn(spare.close(), "closing a network")
        return Network(self._helper, gateway, adopting)

    def keep_spare(self, account: Account) -> None:
        gateway = self._gateway_of(account)
        gateway.spare = gateway.spare or Network(self._helper, gateway)

    def is_usable(self, network: Network, account: Account) -> bool:
        """Whether one that was made ahead has today's rules. The box's addresses can change."""
        with suppress(OSError):
            return network.gateway is self._gateway_of(account) and not network.has_failed
        return False

    async def close_gateways(self) -> None:
        while self._gateways:
            await self._gateways.popitem()[1].close()
        await self._closing.join()

    def close(self) -> None:
        self._helper.close()

    def _gateway_of(self, account: Account) -> Gateway:
        reach = reach_of(
            is_operator=account.is_operator,
            named=self._named,
            edge=self._edge,
            own_addresses=_own_addresses(),
            name_servers=_name_servers(),
        )
        gateway = self._gateways.pop((account.id, reach), None)
        if gateway is None or gateway.has_failed:
            unused = [key for key, one in self._gateways.items() if one.is_unused]
            for key in unused[:-_UNUSED_GATEWAYS_KEPT]:
                self._closing.spawn(self._gateways.pop(key).close(), "closing a gateway")
            gateway = Gateway(self._helper, self._program, reach)
        self._gateways[account.id, reach] = gateway
        return gateway


def _run(
    module: str, *arguments: str, passed: Sequence[int], stdin: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    command = [*command_for(module), *arguments, *map(str, passed)]
    quiet = subprocess.DEVNULL if module == "slirp" else None  # apps could make it fill the log
    return subprocess.Popen(
        command, 0, None, stdin, quiet, quiet, cwd="/", pass_fds=passed, start_new_session=True
    )


def _own_addresses() -> list[str]:
    routes = Path("/proc/net/fib_trie").read_text()
    found = re.findall(r"([\d.]+)\n(?: +/.*\n)*? +/32 host LOCAL", routes)
    return sorted({"127.0.0.1", *found})


def _name_servers() -> list[str]:
    settings = ""
    with suppress(OSError):
        settings = Path("/etc/resolv.conf").read_text(errors="replace")
    return re.findall(r"(?m)^nameserver\s+(\d+\.\d+\.\d+\.\d+)", settings) or ["127.0.0.1"]
