"""How much memory launches take, from /proc."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from carlos.process.family import all_processes

_PSS = re.compile(rb"^Pss: +(\d+) kB", re.MULTILINE)


def memory_by_owner(owners: Mapping[int, str], wanted: Collection[str]) -> dict[str, int]:
    """Bytes, with shared pages divided among their users. The keys are leaders' pids. Blocks."""
    sizes: Counter[str] = Counter()
    found = dict(owners)
    for stat in sorted(all_processes(), key=lambda stat: (stat.started, stat.pid)):
        if owner := found.get(stat.session) or found.get(stat.parent):
            found[stat.pid] = owner
            if owner in wanted:
                sizes[owner] += proportional_size(stat.pid)
    return dict(sizes)


def proportional_size(pid: int) -> int:
    try:
        match = _PSS.search(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return 0
    return int(match[1]) * 1024 if match else 0
