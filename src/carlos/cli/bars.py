"""The progress of long work, on standard error. Bars show only on a terminal."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carlos.model.errors import CarlosError
from carlos.model.names import plain, printable
from carlos.model.times import roughly

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_PIECE = 256 * 1024
_LOGGED_EVERY = 10


class Bars:
    """One bar, for the stage that the work has reached."""

    def __init__(self, progress: "Progress") -> None:
        self._progress = progress
        self._reached: tuple[str, int, int | None] = "working", 0, None
        self._printed_at = 0.0
        self._task: TaskID | None = None

    def show(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self._task is None or stage != self._reached[0]:
            if self._task is not None:
                self._progress.remove_task(self._task)
            self._task = self._progress.add_task(stage, total=total)
        self._reached = stage, done, total
        self._progress.update(self._task, completed=done)

    def hear(self, news: dict[str, Any]) -> None:
        if "stage" in news:
            self.show(news["stage"], news["done"], news["total"])
        elif "step" in news:
            self.show("working")
            self._print(printable(news["step"]))
        elif "output" in news:
            for line in news["output"].splitlines():
                self._print(f"  | {plain(line)}")

    def sending(self, path: Path) -> Iterator[bytes]:
        done, total = 0, path.stat().st_size
        with path.open("rb") as file:
            while piece := file.read(_PIECE):
                done += len(piece)
                self.show("sending", done, total)
                yield piece
        self.show("working")

    def log_when_quiet(self, finished: threading.Event, seconds: float) -> None:
        """Print how far the work is whenever nothing has been printed for that long."""
        began = self._printed_at = time.monotonic()
        while not finished.wait(max(self._printed_at + seconds - time.monotonic(), 0)):
            if time.monotonic() - self._printed_at >= seconds:
                stage, done, total = self._reached
                share = f", {done * 100 // total}% done" if total else ""
                self._print(f"still {stage}{share}, after {roughly(time.monotonic() - began)}")

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        sys.stderr.write(f"{line}\n")


@contextmanager
def bars(*, is_logged: bool = False) -> Iterator[Bars]:
    """With `is_logged`, a line now and then stands in for the bar where there is no terminal."""
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    shown, finished = sys.stderr.isatty(), threading.Event()
    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not shown) as bar:
        work = Bars(bar)
        logger = threading.Thread(target=work.log_when_quiet, args=(finished, _LOGGED_EVERY))
        if is_logged and not shown:
            logger.start()
        try:
            yield work
        except KeyboardInterrupt:
            raise CarlosError("interrupted", "what the box had begun, it finishes") from None
        except CarlosError as error:
            if error.code == "build_failed":
                error.output = ""  # it has just been shown
            raise
        finally:
            finished.set()
            if logger.is_alive():
                logger.join()
