"""Sizes as people type and read them: 500MB, 2GiB."""

import re

from carlos.model.errors import BadInput

_PREFIXES = "kmgt"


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
    if text.strip().lower() in ("", "0", "none"):
        return None
    if not 8 * 10**6 <= (size := parse_size(text)) <= 2**50:
        raise BadInput(f"bad memory limit {text!r}", "expected 8MB or more, like 256MB, or none")
    return size


def format_size(size: float) -> str:
    unit = "B"
    for prefix in "kMGT":
        if size < 999.95:
            break
        size, unit = size / 1000, f"{prefix}B"
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
