"""Sizes as people type and read them: 500MB, 2GiB."""

import re

from carlos.model.errors import BadInput

_PREFIXES = "kmgt"
_NO_LIMIT = ("", "0", "none")


def parse_size(text: str) -> int:
    match = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?b?", text.strip().lower()
    )
    if match is None:
        raise BadInput(f"bad size {text!r}", "expected a form like 500MB, 20GB or 2GiB")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def parse_memory_limit(text: str) -> int | None:
    return _limit(text, "memory", 8)


def parse_disk_limit(text: str) -> int | None:
    return _limit(text, "disk", 1)


def parse_cpu_limit(text: str) -> float | None:
    if (text := text.strip().lower()) in _NO_LIMIT:
        return None
    if not (re.fullmatch(r"[0-9]{0,4}\.?[0-9]{1,3}", text) and 0.01 <= float(text) <= 4096):
        raise BadInput(f"bad cpu limit {text[:80]!r}", "expected cores, like 0.5 or 2, or none")
    return float(text)


def _limit(text: str, name: str, fewest_megabytes: int) -> int | None:
    if text.strip().lower() in _NO_LIMIT:
        return None
    if not fewest_megabytes * 10**6 <= (size := parse_size(text)) <= 2**50:
        expected = f"expected {fewest_megabytes}MB or more, like 256MB, or none"
        raise BadInput(f"bad {name} limit {text!r}", expected)
    return size


def format_size(size: float) -> str:
    unit = "B"
    for prefix in "kMGT":
        if size < 999.95:
            break
        size, unit = size / 1000, f"{prefix}B"
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
