"""Runs a schedule's command beside an instance's serving process, within its limits."""

import asyncio
from typing import Any

from carlos.base.tasks import finishing
from carlos.engine.app_process import OpenRequest
from carlos.model.sizes import format_size
from carlos.model.timers import Outcome, Timer
from carlos.model.times import format_duration
from carlos.runtime.interface import Runtime

MOST_OUTPUT = 10_000_000  # characters
_KEPT_OUTPUT = 1000  # in the history


async def run_command(
    runtime: Runtime, request: OpenRequest, timer: Timer, timeout: float
) -> Outcome:
    """Run the command, and return once it and all that it has started are gone."""
    assert timer.schedule is not None and timer.pending is not None
    cause: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # of stopping it
    app, written = request.app, 0

    def stop(why: str) -> None:
        if not cause.done():
            cause.set_result(why)

    def count(text: str) -> None:
        nonlocal written
        if (written := written + len(text)) > MOST_OUTPUT:
            stop(f"it wrote over {format_size(MOST_OUTPUT)} of output")

    process = runtime.start_scheduled(app.spec, app.server, timer, count)
    app.commands.add(process)
    request.on_cut = lambda: stop("the instance had to stop")
    endings: list[asyncio.Future[Any]] = [process.exited, cause]
    try:
        await asyncio.wait(endings, timeout=timeout, return_when="FIRST_COMPLETED")
        if not process.exited.done():
            stop(f"it did not finish within {format_duration(timeout)}")
        why = cause.result() if cause.done() else None
    finally:
        await finishing(process.stop())
        app.commands.discard(process)
    output = process.last_output()[-_KEPT_OUTPUT:]
    if why:
        return Outcome(None, f"stopped, as {why}", output)
    status = process.exited.result()
    return Outcome(status if status >= 0 else 128 - status, process.ending(), output)
