"""Where some processes are listening, from /proc."""

import os
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

_TCP_LISTEN = "0A"
_UNIX_ACCEPTS = "00010000"


class Listener(NamedTuple):
    address: str
    exposed: bool  # to other machines


def listeners_of(pids: Collection[int]) -> list[Listener]:
    held, found = set(), set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    held.add(os.readlink(descriptor))  # noqa: PTH115
    for pid in pids:  # they share one network, so any that is still there will do
        with suppress(OSError):
            found = {one for inode, one in _all(pid) if f"socket:[{inode}]" in held}
            break
    return sorted(found)


def _all(pid: int) -> Iterator[tuple[str, Listener]]:
    is_shared = Path(f"/proc/{pid}/ns/net").samefile("/proc/self/ns/net")
    for row in (*_table(pid, "tcp"), *_table(pid, "tcp6")):
        if row[3] == _TCP_LISTEN:
            words, port = row[1].split(":")
            # Each four bytes are printed as a number in this machine's own order.
            packed = b"".join(
                socket.ntohl(int(words[at : at + 8], 16)).to_bytes(4)
                for at in range(0, len(words), 8)
            )
            host = ip_address(packed)
            host = host.ipv4_mapped or host if isinstance(host, IPv6Address) else host
            shown = f"[{host}]" if host.version == 6 else host
            yield row[9], Listener(f"{shown}:{int(port, 16)}", is_shared and not host.is_loopback)
    for row in _table(pid, "unix"):
        if len(row) > 7 and row[3] == _UNIX_ACCEPTS:
            yield row[6], Listener(row[7], exposed=False)


def _table(pid: int, name: str) -> list[list[str]]:
    path = Path(f"/proc/{pid}/net", name)
    lines = path.read_text(errors="replace").splitlines()[1:] if path.exists() else []
    return [line.split() for line in lines]
