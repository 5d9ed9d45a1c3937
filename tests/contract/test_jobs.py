import asyncio
import os
import signal
from contextlib import closing

import pytest

from carlos.base import progress
from carlos.base.jobs import ForkedJobs, Priority
from carlos.model.errors import BadInput, CarlosError
from carlos.model.sizes import parse_size
from tests.contract.http.peers import on_uvloop, until


@on_uvloop
async def test_a_job_runs_elsewhere_and_its_news_result_or_error_comes_back():
    with closing(ForkedJobs(2)) as jobs:
        heard = []
        progress.listener.set(heard.append)
        assert await jobs.run(Priority.URGENT, os.getpid) != os.getpid()
        await jobs.run(Priority.BACKGROUND, progress.tell, {"stage": "one"})
        assert heard == [{"stage": "one"}]
        with pytest.raises(BadInput, match="bad size 'x'; expected"):
            await jobs.run(Priority.URGENT, parse_size, "x")
        with pytest.raises(CarlosError, match="job's process died"):
            await jobs.run(Priority.URGENT, signal.raise_signal, signal.SIGKILL)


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

    with closing(ForkedJobs(2)) as jobs:
        job = asyncio.create_task(jobs.run(Priority.BACKGROUND, pipe.read_bytes))
        await until(job_is_reading)
        job.cancel()
        await asyncio.wait([job])
        await until(lambda: not job_is_reading())
    for end in ends:
        os.close(end)


@on_uvloop
async def test_a_lost_forker_is_replaced():
    with closing(ForkedJobs(2)) as jobs:
        forker = await jobs.run(Priority.URGENT, os.getppid)
        os.kill(forker, signal.SIGKILL)
        os.waitid(os.P_PID, forker, os.WEXITED | os.WNOWAIT)
        assert await jobs.run(Priority.URGENT, os.getppid) != forker
