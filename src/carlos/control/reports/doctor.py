"""The checks of `carlos doctor` that need no trial process."""

import asyncio
import ctypes
import os
import platform
import resource
import shutil
import sqlite3
import time
from dataclasses import replace
from pathlib import Path

from carlos.base.files import new_id
from carlos.base.jobs import Jobs, Priority
from carlos.base.layout import Layout
from carlos.base.machine import output_of
from carlos.base.sandbox.running import SHELL
from carlos.model.checks import Check, check_version
from carlos.model.errors import CarlosError, StoreDown
from carlos.model.sizes import format_size
from carlos.storage.store import DirectoryStore, Store

_LITTLE_DISK, _NO_DISK = 2 * 10**9, 100 * 10**6
_FEW_DESCRIPTORS = 16_384
_CLOCK_UNSYNCHRONISED = 5
_OPTIONAL_PROGRAMS = {"caddy": "version", "node": "--version"}


async def examine(layout: Layout, store: Store, jobs: Jobs) -> list[Check]:
    of_store = await jobs.run(Priority.URGENT, check_store, store, layout.root)
    versions = await asyncio.to_thread(_versions)
    return [_user(), _disk(layout.root), _descriptors(), _clock(), of_store, *versions]


def check_store(store: Store, data: Path) -> Check:
    """Check that the store takes a write, a read and a delete. This blocks."""
    key, began = f"doctor-{new_id()}", time.monotonic()
    if not (isinstance(store, DirectoryStore) and not store.root.exists() and not data.exists()):
        try:
            store.put(key, key.encode())
            content = store.get(key)
            store.delete([key])
        except StoreDown as error:
            return Check("store", "failed", str(error))
        if content != key.encode():
            return Check("store", "failed", f"{store} did not give back what it was given")
    if isinstance(store, DirectoryStore) and _device(store.root) == _device(data):
        return Check("store", "warning", f"{store} would be lost with this disk; see --store")
    took = f"{(time.monotonic() - began) * 1000:.0f} ms"
    return Check("store", "ok", f"{store} took a write, a read and a delete in {took}")


def _versions() -> list[Check]:
    checks = [
        check_version("python", platform.python_version()),
        check_version("sqlite", sqlite3.sqlite_version),
        _version_of("bash", SHELL, "--version"),
    ]
    for name, question in _OPTIONAL_PROGRAMS.items():
        if program := shutil.which(name):
            check = _version_of(name, program, question)
            # A box that does not use the program is well. With --tls, "https" tries Caddy itself.
            checks.append(check if check.status == "ok" else replace(check, status="warning"))
    return checks


def _version_of(name: str, *command: str) -> Check:
    try:
        return check_version(name, output_of(*command))
    except CarlosError as error:
        return Check(name, "failed", str(error))


def _user() -> Check:
    if os.geteuid() == 0:
        return Check("user", "warning", "apps would be root, if without its powers; use another")
    return Check("user", "ok", "the box does not run as root")


def _disk(data: Path) -> Check:
    free = shutil.disk_usage(_existing(data)).free
    detail = f"{format_size(free)} free for {data}"
    if free < _NO_DISK:
        return Check("disk", "failed", detail)
    return Check("disk", "warning" if free < _LITTLE_DISK else "ok", detail)


def _descriptors() -> Check:
    used = len(list(Path("/proc/self/fd").iterdir()))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    detail = f"{used:,} of {most:,} in use"
    if most < _FEW_DESCRIPTORS or used > 0.8 * most:
        return Check("descriptors", "warning", f"{detail}; raise the hard limit, LimitNOFILE=")
    return Check("descriptors", "ok", detail)


def _clock() -> Check:
    state = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))  # all zero: it only reads
    if state in (-1, _CLOCK_UNSYNCHRONISED):
        return Check("clock", "warning", "nothing keeps it in time, so ticks will drift; run NTP")
    return Check("clock", "ok", "it is synchronised")


def _device(path: Path) -> int:
    return _existing(path).stat().st_dev


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())
