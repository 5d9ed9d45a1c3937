import asyncio
import os
import signal
from contextlib import closing

import pytest

from carlos.core.errors import BadInput, CarlosError
from carlos.core.sizes import parse_size
from carlos.system import progress
from carlos.system.helpers import ForkedHelpers, Lane
from tests.wire.peers import on_uvloop, until


@on_uvloop
async def test_a_job_runs_elsewhere_and_its_news_result_or_error_comes_back():
    with closing(ForkedHelpers(2)) as helpers:
        heard = []
        progress.listener.set(heard.append)
        assert await helpers.run(Lane.URGENT, os.getpid) != os.getpid()
        await helpers.run(Lane.BACKGROUND, progress.tell, {"stage": "one"})
        assert heard == [{"stage": "one"}]
        with pytest.raises(BadInput, match="bad size 'x'; expected"):
            await helpers.run(Lane.URGENT, parse_size, "x")
        with pytest.raises(CarlosError, match="helper process died"):
            await helpers.run(Lane.URGENT, signal.raise_signal, signal.SIGKILL)


@on_uvloop
async def test_a_cancelled_job_has_ended(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    ends = []

    def job_is_reading():
        try:
            ends.append(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
        except OSError:
            return False
        return True

    with closing(ForkedHelpers(2)) as helpers:
        job = asyncio.create_task(helpers.run(Lane.BACKGROUND, pipe.read_bytes))
        await until(job_is_reading)
        job.cancel()
        await asyncio.wait([job])
        await until(lambda: not job_is_reading())
    for end in ends:
        os.close(end)


@on_uvloop
async def test_a_lost_forker_is_replaced():
    with closing(ForkedHelpers(2)) as helpers:
        forker = await helpers.run(Lane.URGENT, os.getppid)
        os.kill(forker, signal.SIGKILL)
        os.waitid(os.P_PID, forker, os.WEXITED | os.WNOWAIT)
        assert await helpers.run(Lane.URGENT, os.getppid) != forker
