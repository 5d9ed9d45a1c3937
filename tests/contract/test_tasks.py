import asyncio
import weakref

import pytest

from carlos.base.tasks import Tasks, finishing, forever, free_frames, shielded
from carlos.model.errors import Unavailable


@pytest.mark.parametrize("protect", [shielded, finishing])
@pytest.mark.parametrize(("error", "is_bug"), [(Unavailable("no lease"), False), (KeyError, True)])
def test_a_failure_after_its_caller_left_has_a_traceback_only_if_it_is_a_bug(
    protect, error, is_bug, caplog
):
    async def fail_after_cancelling(caller):
        caller.cancel()
        for _ in range(5):  # turns of the loop, in which the caller stops listening
            await asyncio.sleep(0)
        raise error

    async def call():
        await protect(fail_after_cancelling(asyncio.current_task()))

    async def scenario():
        asyncio.ensure_future(call())  # noqa: RUF006
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    asyncio.run(scenario())
    logged = [record for record in caplog.records if record.name == "carlos.base.tasks"]
    assert [bool(record.exc_info) for record in logged] == [is_bug]


def test_cancelling_also_ends_what_is_spawned_as_the_others_unwind():
    tasks, late = Tasks(), []

    async def spawn_on_the_way_out():
        try:
            await forever()
        finally:
            late.append(tasks.spawn(forever(), "late"))

    async def scenario():
        tasks.spawn(spawn_on_the_way_out(), "early")
        await asyncio.sleep(0)
        async with asyncio.timeout(5):
            await tasks.cancel()

    asyncio.run(scenario())
    assert [task.cancelled() for task in late] == [True]


def test_an_error_that_is_kept_lets_go_of_what_its_work_held():
    held = weakref.WeakSet()

    def fail():
        held.add(data := asyncio.Event())
        raise OSError(f"cannot send {data}")

    def work():
        try:
            fail()
        except OSError:
            raise ValueError from None

    with pytest.raises(ValueError, match=r"^$") as raised:
        work()
    assert len(held) == 1
    free_frames(raised.value)
    assert len(held) == 0


def test_freeing_an_errors_frames_leaves_whoever_caught_it_running():
    def catcher():
        try:
            raise ValueError
        except ValueError as error:
            yield error
        yield "still running"

    free_frames(next(running := catcher()))
    assert next(running) == "still running"
