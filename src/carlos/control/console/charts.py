"""Draws the console's charts as SVG paths. Each picture is WIDTH by 1, and is stretched to fit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

WIDTH = 1000
_THINNEST = 0.25


def blocks(spans: Iterable[tuple[float, float]]) -> str:
    return "".join(
        f"M{left * WIDTH:.2f} 0v1h{max(_THINNEST, (right - left) * WIDTH):.2f}V0z"
        for left, right in spans
    )


def strokes(places: Iterable[float]) -> str:
    return "".join(f"M{place * WIDTH:.2f} 0v1" for place in places)


def steps(values: Sequence[int], top: int) -> str:
    """A step chart. Its path begins and ends at the bottom, so that it can be filled."""
    across = (f"V{1 - value / top:.3f}h{WIDTH / len(values):.3f}" for value in values)
    return f"M0 1{''.join(across)}V1"


def shares(amounts: Mapping[str, float], whole: float) -> Iterator[tuple[str, str]]:
    """A block for each amount, side by side, as wide as its share of the whole."""
    left = 0.0
    for name, amount in amounts.items():
        yield name, blocks([(left, left := left + amount / whole)])


def axis(start: float, end: float, count: int = 5) -> list[float]:
    return [start + (end - start) * n / (count - 1) for n in range(count)]
