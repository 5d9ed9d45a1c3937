"""The one place where members' code is started."""

import asyncio
import json
import logging
import os
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from carlos.process.family import MARKER_VARIABLE, Family, read_stat, until_exit
from carlos.process.interface import StartFailed
from carlos.process.listeners import Listener, listeners_of
from carlos.process.memory import memory_by_owner
from carlos.process.output import Output, Sink
from carlos.system.files import make_directory, new_id

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Environment:
    variables: Mapping[str, str]
    secrets: Collection[str] = ()  # the values to take out of the output


@dataclass(frozen=True)
class Launch:
    command: Sequence[str | Path]
    directory: Path
    environment: Environment
    output: Sink
    owner: str = ""  # whose memory it counts as
    stdio: tuple[int, int, int] | None = None  # descriptors to use in place of `output`


def in_shell(line: str) -> list[str]:
    return ["/bin/sh", "-c", line]


class Launcher:
    """Keeps a file per live launch, from which the next box finds what a dead one left."""

    def __init__(self, ledger: Path, stop_patience: float) -> None:
        make_directory(ledger)
        self._ledger = ledger
        self._patience = stop_patience
        self._children: WeakKeyDictionary[Child, str] = WeakKeyDictionary()
        # A ledger from before a reboot, or in a copy of the directory, names others' processes.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._owner = f"{boot}:{ledger.stat().st_dev}:{ledger.stat().st_ino}"

    def launch(self, spec: Launch) -> "Child":
        family = Family(new_id())
        entry = self._ledger / family.marker
        try:
            self._note(entry, family)
            popen, pipe = _spawn(spec, family.marker)
        except OSError as error:
            entry.unlink(missing_ok=True)
            raise StartFailed(f"the release could not be started: {error}") from error
        stat = read_stat(popen.pid)
        family = Family(family.marker, popen.pid, stat.started if stat else 0)
        with suppress(OSError):  # the marker alone finds nearly everything
            self._note(entry, family)
        output = Output(pipe, spec.output, spec.environment.secrets)
        child = Child(popen, output, family, entry, self._patience)
        self._children[child] = spec.owner
        return child

    async def memory(self, owners: Collection[str]) -> dict[str, int]:
        leaders = {
            child.pid: owner
            for child, owner in self._children.items()
            if owner in owners and not child.exited.done()
        }
        return await asyncio.to_thread(memory_by_owner, leaders) if leaders else {}

    async def stop_leftovers(self) -> None:
        await asyncio.gather(*(self._stop_leftover(entry) for entry in self._ledger.iterdir()))

    async def _stop_leftover(self, entry: Path) -> None:
        notes = [json.loads(line) for line in entry.read_bytes().split(b"\n")[:-1]]
        if notes and notes[-1]["owner"] == self._owner:
            log.warning("stopping what the last box left running (launch %s)", entry.name)
            await Family(**notes[-1]["family"]).end(self._patience)
        entry.unlink()

    def _note(self, entry: Path, family: Family) -> None:
        with entry.open("a") as file:
            file.write(json.dumps({"owner": self._owner, "family": asdict(family)}) + "\n")


def _spawn(spec: Launch, marker: str) -> tuple[subprocess.Popen[bytes], int]:
    reading, writing = os.pipe()
    stdin, stdout, stderr = spec.stdio or (subprocess.DEVNULL, writing, writing)
    try:
        popen = subprocess.Popen(
            spec.command,
            cwd=spec.directory,
            env={**spec.environment.variables, MARKER_VARIABLE: marker},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    except BaseException:
        os.close(reading)
        raise
    finally:
        os.close(writing)
    return popen, reading


class Child:
    def __init__(
        self,
        popen: subprocess.Popen[bytes],
        output: Output,
        family: Family,
        entry: Path,
        patience: float,
    ) -> None:
        self.pid = popen.pid
        self._popen = popen
        self._output = output
        self._family = family
        self._entry = entry
        self._patience = patience
        self._stopping: asyncio.Task[None] | None = None
        self.exited = asyncio.create_task(self._exit_status(os.pidfd_open(popen.pid)))

    def last_output(self) -> str:
        return self._output.tail()

    async def listeners(self) -> list[Listener]:
        return await asyncio.to_thread(lambda: listeners_of(self._family.pids()))

    async def stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _exit_status(self, handle: int) -> int:
        try:
            await until_exit(handle)
        finally:
            os.close(handle)
        # Left unreaped until the stop, so that its pid keeps naming this launch's session.
        result = os.waitid(os.P_PID, self._popen.pid, os.WEXITED | os.WNOWAIT)
        assert result is not None
        return result.si_status if result.si_code == os.CLD_EXITED else -result.si_status

    async def _stop(self) -> None:
        while True:
            try:
                await self._family.end(self._patience)
                break
            except OSError as error:  # out of descriptors; giving up would leave it running
                log.error("cannot stop process %d yet: %s", self._popen.pid, error)
                await asyncio.sleep(1)
        await self.exited
        self._popen.wait()
        self._output.close()
        self._entry.unlink(missing_ok=True)
