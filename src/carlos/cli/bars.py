"""The progress of long work, on standard error. Bars show only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carlos.model.errors import CarlosError
from carlos.model.names import plain, printable

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_PIECE = 256 * 1024


class Bars:
    """One bar, for the stage that the work has reached."""

    def __init__(self, progress: "Progress") -> None:
        self._progress = progress
        self._stage: str | None = None
        self._task: TaskID | None = None

    def show(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self._task is None or stage != self._stage:
            if self._task is not None:
                self._progress.remove_task(self._task)
            self._stage, self._task = stage, self._progress.add_task(stage, total=total)
        self._progress.update(self._task, completed=done)

    def hear(self, news: dict[str, Any]) -> None:
        if "stage" in news:
            self.show(news["stage"], news["done"], news["total"])
        elif "step" in news:
            self.show("working")
            print(printable(news["step"]), file=sys.stderr)
        elif "output" in news:
            for line in news["output"].splitlines():
                print(f"  | {plain(line)}", file=sys.stderr)

    def sending(self, path: Path) -> Iterator[bytes]:
        done, total = 0, path.stat().st_size
        with path.open("rb") as file:
            while piece := file.read(_PIECE):
                done += len(piece)
                self.show("sending", done, total)
                yield piece


@contextmanager
def bars() -> Iterator[Bars]:
    from rich.console import Console
    from rich.progress import Progress

    shown = sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, disable=not shown) as progress:
        try:
            yield Bars(progress)
        except KeyboardInterrupt:
            raise CarlosError("interrupted", "what the box had begun, it finishes") from None
        except CarlosError as error:
            if error.code == "build_failed":
                error.output = ""  # it has just been shown
            raise
