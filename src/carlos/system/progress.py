"""News from long work, for whoever asked for it. With nobody listening it goes nowhere."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

News = dict[str, Any]

listener: ContextVar[Callable[[News], None] | None] = ContextVar("listener", default=None)


def tell(news: News) -> None:
    if listen := listener.get():
        listen(news)


class Stage:
    """One stage of work, told in steps of a hundredth. With no total, only its start is told."""

    def __init__(self, stage: str, total: int | None = None) -> None:
        self._stage = stage
        self._total = total
        self._done = 0
        self._tell()

    def advance(self, amount: int) -> None:
        before, self._done = self._done, self._done + amount
        if self._total and before * 100 // self._total != self._done * 100 // self._total:
            self._tell()

    def _tell(self) -> None:
        tell({"stage": self._stage, "done": self._done, "total": self._total})
