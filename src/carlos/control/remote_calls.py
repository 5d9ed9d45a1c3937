"""Remote calls: functions that run on a certain box. Without a fleet, each is a plain call.

The arguments and the result cross the link as JSON, by their annotations. Boxes of two versions
meet in an upgrade, so a remote call keeps its module, its name and its arguments, and the models in
them only gain fields with defaults.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_type_hints

from pydantic import TypeAdapter

from carlos.base import progress
from carlos.base.progress import News
from carlos.base.tasks import Tasks, all_of
from carlos.engine.fleet.calls import Gone, Unreachable
from carlos.engine.fleet.router import Stranded
from carlos.engine.fleet.view import Peer
from carlos.model.errors import CarlosError, NotFound

if TYPE_CHECKING:
    import httpx

    from carlos.control.context import Context

T = TypeVar("T")
Work = Callable[..., Coroutine[Any, Any, Any]]
W = TypeVar("W", bound=Work)

REMOTE_CALLS = "/errands/"


class RemoteCall:
    def __init__(self, work: Work) -> None:
        self.work = work
        self.name = f"{work.__module__.rpartition('.')[2]}.{work.__name__.lstrip('_')}"

    @cached_property
    def _shapes(self) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
        _, *arguments, result = get_type_hints(self.work).values()
        return TypeAdapter(tuple[*arguments]), TypeAdapter(result)  # type: ignore[valid-type]

    async def send(self, box: "Context", peer: Peer, *arguments: object) -> Any:
        """Make the call on another box, and pass its progress on.

        Raises Gone, or what the call raised there.
        """

        async def read(answer: "httpx.Response") -> Any:
            if not answer.is_success:
                raise ConnectionError(f"it answered {answer.status_code}")
            async for line in answer.aiter_lines():
                news = json.loads(line)
                if "result" in news:
                    return self._shapes[1].validate_python(news["result"])
                if "error" in news:
                    raise CarlosError.rebuilt(news["error"])
                progress.tell(news)
            raise ConnectionError("its answer broke off")

        assert box.fleet is not None
        content = self._shapes[0].dump_json(arguments)
        return await box.fleet.calls.call(
            peer, "POST", f"{REMOTE_CALLS}{self.name}".encode(), [], content, read
        )

    async def do(self, box: "Context", content: bytes) -> Any:
        result = await self.work(box, *self._shapes[0].validate_json(content))
        return self._shapes[1].dump_python(result, mode="json")


_KNOWN: dict[str, RemoteCall] = {}


def find_call(name: str) -> RemoteCall:
    if name not in _KNOWN:
        raise NotFound(f"another box does not know the call {name}", "finish the upgrade")
    return _KNOWN[name]


def on_every_box(work: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., Awaitable[list[T]]]:
    """Run a function on every box, and list the results with this box's first.

    A box that leaves the fleet meanwhile gives none.
    """
    return _on_boxes(work, Gone)


def on_every_box_that_answers(
    work: Callable[..., Coroutine[Any, Any, T]],
) -> Callable[..., Awaitable[list[T]]]:
    """Like `on_every_box`, but a box that cannot be reached gives no result either."""
    return _on_boxes(work, Gone, Unreachable)


def _on_boxes(
    work: Callable[..., Coroutine[Any, Any, T]], *excuses: type[CarlosError]
) -> Callable[..., Awaitable[list[T]]]:
    call = _register(work)

    async def ask(box: "Context", peer: Peer, *arguments: object) -> list[T]:
        with suppress(*excuses):
            return [await call.send(box, peer, *arguments)]
        return []

    async def everywhere(box: "Context", *arguments: object) -> list[T]:
        if box.fleet is None:
            return [await work(box, *arguments)]
        asked = (ask(box, peer, *arguments) for peer in box.fleet.view.others)
        own, *others = await all_of([work(box, *arguments), *asked])
        return [own, *(result for results in others for result in results)]

    return everywhere


def kept_up_on_every_box(work: Work) -> Callable[..., AbstractAsyncContextManager[list[News]]]:
    """Keep a function that only reports news running on every box, including later ones.

    Entering the block waits for each box's first news, and gives those. The rest goes to `hear`.
    """
    call = _register(work)

    @asynccontextmanager
    async def everywhere(
        box: "Context", hear: Callable[[News], None], *arguments: object
    ) -> AsyncIterator[list[News]]:
        tasks = Tasks()
        asked: dict[Peer | None, tuple[asyncio.Future[Any], asyncio.Future[News]]] = {}

        async def ask(peer: Peer | None, first: asyncio.Future[News]) -> None:
            progress.listener.set(lambda news: (hear if first.done() else first.set_result)(news))
            with suppress(Gone):
                await (call.send(box, peer, *arguments) if peer else work(box, *arguments))

        def ask_the_unasked() -> None:
            for peer in {None, *(box.fleet.view.others if box.fleet else ())} - asked.keys():
                first: asyncio.Future[News] = asyncio.Future()
                asked[peer] = tasks.spawn(ask(peer, first), call.name), first

        async def ask_newcomers() -> None:
            while box.fleet:
                ask_the_unasked()
                await box.fleet.view.changed.wait()

        try:
            ask_the_unasked()
            tasks.spawn(ask_newcomers(), call.name)
            for task, first in list(asked.values()):
                await asyncio.wait([task, first], return_when="FIRST_COMPLETED")
                if task.done():
                    task.result()
            yield [first.result() for _, first in asked.values() if first.done()]
        finally:
            await tasks.cancel()

    return everywhere


def at_its_owner(work: W) -> W:
    """Run a function on the owner of the instance whose id follows `box`.

    If that box is lost meanwhile, the function runs again on the new owner.
    """

    @wraps(work)
    async def routed(box: "Context", instance_id: str, *arguments: object) -> Any:
        while box.router and (peer := await box.router.locate(instance_id)):
            with suppress(Gone):
                return await call.send(box, peer, instance_id, *arguments)
        return await work(box, instance_id, *arguments)

    call = _register(routed)
    return cast(W, routed)


def once_at_its_owner(work: W) -> W:
    """Like `at_its_owner`, for work that must not be repeated. Raises Gone if that box is lost."""

    @wraps(work)
    async def routed(box: "Context", instance_id: str, *arguments: object) -> Any:
        if box.router and (peer := await box.router.locate(instance_id)):
            return await call.send(box, peer, instance_id, *arguments)
        return await work(box, instance_id, *arguments)

    call = _register(routed)
    return cast(W, routed)


def at_their_owners(work: W) -> W:
    """Like `at_its_owner`, for a list of ids. The owners' lists of results are joined."""

    async def ask(box: "Context", peer: Peer | None, ids: list[str], *arguments: object) -> Any:
        if peer is None:
            return await work(box, ids, *arguments)
        with suppress(Gone):
            return await call.send(box, peer, ids, *arguments)
        return await routed(box, ids, *arguments)

    @wraps(work)
    async def routed(box: "Context", instance_ids: list[str], *arguments: object) -> Any:
        if box.router is None:
            return await work(box, instance_ids, *arguments)
        shares: dict[Peer | None, list[str]] = defaultdict(list)
        for instance_id in instance_ids:
            with suppress(Stranded):
                shares[await box.router.locate(instance_id)].append(instance_id)
        each = await all_of(ask(box, peer, ids, *arguments) for peer, ids in shares.items())
        return [result for results in each for result in results]

    call = _register(routed)
    return cast(W, routed)


def _register(work: Work) -> RemoteCall:
    call = RemoteCall(work)
    assert call.name not in _KNOWN
    _KNOWN[call.name] = call
    return call
