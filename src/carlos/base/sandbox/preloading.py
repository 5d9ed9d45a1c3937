"""Imports libraries for a template, but none whose import would carry something into instances.

A trial fork imports the list under watch. Whatever is being imported when something suspect
happens is left out, and then so is whatever imports that. Trials repeat until one is clean.
"""

import _thread
import importlib
import json
import os
import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_MOST_TRIALS = 12


class _LeftOut(BaseException):
    """Stops an import. It is not an Exception, so no library mistakes it for a missing extra."""


class _Arguments(list[str]):
    """A list for sys.argv whose reads can be watched, as a plain list's cannot."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (self.copy(),)  # multiprocessing sends it to a new interpreter


class Preloader:
    def __init__(self, varying: Collection[str], own: Collection[str]) -> None:
        self._varying = varying  # the variables that differ between this and an instance
        self._own = own  # the top-level names of the app's modules
        self._wanted = ""
        self.left_out: dict[str, str] = {}  # why; empty for one that only imports another
        self.variables_read: set[str] = set()

    def preload(self, names: list[str]) -> bool:
        """Import the modules. Returns whether this process now holds only what is safe to fork."""
        for _ in range(_MOST_TRIALS):
            before, self.left_out = self.left_out, self._trial(names)
            if self.left_out == before:
                self._import_all(names)
                return self.left_out == before
        return False

    def find_spec(self, name: str, *_: object) -> None:
        if name in self.left_out or name.partition(".")[0] in self._own:
            self._leave_out("")
            raise _LeftOut

    def _trial(self, names: list[str]) -> dict[str, str]:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.nice(19)
                self._import_all(names)
                with os.fdopen(writing, "w") as pipe:
                    json.dump(self.left_out, pipe)
            finally:
                os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            found: dict[str, str] = json.load(pipe)
        os.waitpid(child, 0)
        return found

    def _import_all(self, names: list[str]) -> None:
        self.left_out = dict(self.left_out)
        with self._watching():
            for self._wanted in names:
                if not (self._wanted in self.left_out or self._wanted in sys.modules):
                    self._import()

    def _import(self) -> None:
        before = _holdings()
        try:
            importlib.import_module(self._wanted)
        except (_LeftOut, ImportError):
            pass  # an extra that is not installed is as missing in a plain start
        except BaseException:
            self._leave_out("cannot be imported alone")
        for what, then, now in zip(_HELD, before, _holdings(), strict=True):
            if now != then:
                self._leave_out(what)

    def _leave_out(self, why: str) -> None:
        if why == _DRAWS and _HARMLESS_DRAWS & set(_stack(sys._getframe())):
            return
        importing = (name for name, function in _stack(sys._getframe()) if function == "<module>")
        for name in (*importing, self._wanted):
            self.left_out.setdefault(name, why)
            why = ""

    @contextmanager
    def _watching(self) -> Iterator[None]:
        def read(_: object, name: str | bytes) -> None:
            if (name := os.fsdecode(name)) in self._varying:
                self._leave_out(f"reads ${name}")
            self.variables_read.add(name)

        def seeded(_: object, seed: object = None, *__: object) -> None:
            if seed is None:
                self._leave_out(_DRAWS)

        def suspect(why: str) -> Callable[..., None]:
            return lambda *_: self._leave_out(why)

        environ = type(os.environ)
        watched: list[tuple[object, str, Callable[..., None]]] = [
            (environ, "__getitem__", read),
            (environ, "__iter__", suspect("reads the whole environment")),
            (environ, "__setitem__", suspect("sets a variable")),
            (random.Random, "seed", seeded),
            *((owner, name, suspect(_DRAWS)) for owner, name in _SOURCES_OF_CHANCE),
            (os, "getpid", suspect("notes its process id")),
            *((_Arguments, name, suspect("reads its arguments")) for name in _WAYS_TO_READ),
        ]
        with ExitStack() as restoring:
            for owner, name, listener in watched:
                restoring.enter_context(_listening(owner, name, listener))
            sys.argv = _Arguments(sys.argv)
            sys.meta_path.insert(0, self)
            restoring.callback(sys.meta_path.remove, self)
            yield


_DRAWS = "draws random numbers"
# One draws names for its context keys. The other draws a key, which `renew` replaces.
_HARMLESS_DRAWS = {("opentelemetry.context", "create_key"), ("multiprocessing.process", "__init__")}
_SOURCES_OF_CHANCE = ((os, "urandom"), (os, "getrandom"), (random, "_urandom"))
_WAYS_TO_READ = ("__getitem__", "__iter__", "__contains__", "__len__")
_HELD = (
    "starts a thread",
    "keeps a file or socket open",
    "shares memory",
    _DRAWS,
    "changes directory",
)


def renew() -> None:
    """Replace the secrets that a child must not share. Python itself reseeds `random`."""
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)


def _holdings() -> tuple[object, ...]:
    threads, files = (len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd"))
    with open("/proc/self/maps", "rb") as maps:
        shared = maps.read().count(b" rw-s ")
    return threads + _thread._count(), files, shared, random.getstate(), os.getcwd()


def _stack(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """Modules and functions, the innermost first."""
    while frame:
        if spec := frame.f_globals.get("__spec__"):
            yield spec.name, frame.f_code.co_name
        frame = frame.f_back


@contextmanager
def _listening(owner: object, name: str, listener: Callable[..., None]) -> Iterator[None]:
    original, is_on = getattr(owner, name), True

    def heard(*arguments: Any, **named: Any) -> Any:
        if is_on:  # a library may keep this function
            listener(*arguments)
        return original(*arguments, **named)

    setattr(owner, name, heard)
    try:
        yield
    finally:
        is_on = False
        setattr(owner, name, original)
