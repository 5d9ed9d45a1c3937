"""Leads up to a reload: it tries the installed version, and finds a moment with no open request."""

import asyncio
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from carlos.base.tasks import finishing, mark_heard
from carlos.model.errors import CarlosError
from carlos.server.front import Front
from carlos.server.trial import MEMBERS_VARIABLE, TRIAL_VARIABLE

log = logging.getLogger(__name__)

_TRIAL_TIMEOUT = 120
_OPEN_WORK_GETS = 30  # while the box serves on
_PAUSED_FOR = 1  # at most, while open requests end
_LAST_PAUSE = 3  # on a box that is never quiet, some requests have only just begun
_LOOK_EVERY = 0.02


class Reloads:
    def __init__(self, scratch: Path, has_members: Callable[[], Awaitable[bool]]) -> None:
        self._has_members = has_members
        self.started = time.time()
        self._scratch = scratch
        self._trial: asyncio.Task[None] | None = None
        self._has_passed = asyncio.Event()

    def begin(self) -> asyncio.Task[None]:
        """Try the installed version, unless that is under way or has passed."""
        if self._trial is None or (self._trial.done() and not self._has_passed.is_set()):
            self._trial = asyncio.create_task(self._try())
            self._trial.add_done_callback(mark_heard)
        return self._trial

    async def ask(self) -> None:
        await asyncio.shield(self.begin())

    async def until_paused(self, front: Front) -> None:
        """Return once a trial has passed, and the box has paused with no request open.

        A slow request holds nobody up, because the box serves on until that has ended.
        """
        await self._has_passed.wait()
        deadline, oldest = time.monotonic() + _OPEN_WORK_GETS, front.busy()
        while True:
            await _until_ended(front.busy(), front.busy, deadline)
            is_last, is_done = time.monotonic() >= deadline, False
            front.pause()
            try:
                await asyncio.sleep(_LOOK_EVERY)  # for connections that have just been accepted
                pause = _LAST_PAUSE if is_last else _PAUSED_FOR
                await _while(lambda: front.busy() - oldest, time.monotonic() + pause)
                if is_done := is_last or not front.busy():
                    return
            finally:
                if not is_done:
                    await finishing(front.resume())

    async def _try(self) -> None:
        log.info("trying the installed version, for a reload")
        try:
            has_members = await self._has_members()
        except CarlosError as error:
            log.error("no reload, as the accounts cannot be read: %s", error)
            raise
        with tempfile.TemporaryDirectory(dir=self._scratch) as directory:
            failure = await _run_trial(Path(directory), has_members)
        if failure is not None:
            reason = failure.strip().rpartition("\n")[2].removeprefix("carlos: ")
            log.error("no reload, as the installed version cannot start:\n%s", failure.rstrip())
            raise CarlosError(
                f"the installed version cannot start: {reason}", "the running one serves on"
            )
        self._has_passed.set()


async def _run_trial(directory: Path, has_members: bool) -> str | None:
    """Run this box's command line as a trial. Returns the end of its output if it fails."""
    variables = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    variables[MEMBERS_VARIABLE] = "1" if has_members else ""
    with (directory / "output").open("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                sys.orig_argv,
                env=variables | {TRIAL_VARIABLE: str(directory / "data")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return str(error)
        try:
            await _while(lambda: process.poll() is None, time.monotonic() + _TRIAL_TIMEOUT)
            if process.returncode is None:
                return f"it did not start within {_TRIAL_TIMEOUT}s"
        finally:
            process.kill()
            process.wait()
        output.seek(0)
        return output.read()[-2000:] or "it ended without a word" if process.returncode else None


async def _until_ended(
    work: set[object], open_now: Callable[[], set[object]], deadline: float
) -> None:
    await _while(lambda: work & open_now(), deadline)


async def _while(condition: Callable[[], object], deadline: float) -> None:
    while condition() and time.monotonic() < deadline:
        await asyncio.sleep(_LOOK_EVERY)
