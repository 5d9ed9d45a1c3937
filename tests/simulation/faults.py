"""Known faults, each as an edit that puts it back into the machine's source.

The machine's own invariants are switched off, so only the ledger can find a fault.
"""

import inspect
import sys
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from carlos.model.instance import machine


class Fault(NamedTuple):
    edits: dict
    commits_are_conditional: bool = True


FAULTS = {
    "1: a release does not look whether an import has changed the data": Fault(
        {
            "case Ownership.LEAVING if s.is_idle and s.is_safe:": (
                "case Ownership.LEAVING if s.is_down and not s.commit and s.stored:"
            )
        }
    ),
    "2: a drain passes over a snapshot that failed": Fault(
        {
            "    _refuse_for_lack_of_a_snapshot(step, error)": (
                "    if any(map(m.is_part_of_leaving, s.requests)):\n"
                "        s.captured, s.copy, s.job_retry = s.local, Copy.SOUND if work.at_rest "
                "else s.copy, None\n"
                "    step.refuse_all(m.Replace, error)"
            )
        }
    ),
    "3: a box that has lost its lease goes on saving": Fault(
        {
            "if s.ownership in (Ownership.FENCED, Ownership.PURGING):": (
                "if s.ownership is Ownership.PURGING:"
            )
        }
    ),
    "4: a former owner writes the status": Fault(
        {
            "        if not s.is_responsible or s.ownership is Ownership.DELETING:": (
                "        if not (s.is_responsible or isinstance(request, m.Amend)) or "
                "s.ownership is Ownership.DELETING:"
            ),
            "if s.is_shutting_down or (s.closed_by and not is_kept):": (
                "if s.is_shutting_down or (s.closed_by and not is_kept and "
                "not isinstance(request, m.Amend)):"
            ),
            "if s.is_responsible and not s.commit and": "if not s.commit and",
        },
        commits_are_conditional=False,
    ),
    "5: a failure to tidy up skips the closing of the data": Fault(
        {
            "case m.Drain() | m.Terminate() | m.Close() | m.Discard():": (
                "case m.Close():\n            s.job = work\n"
                "        case m.Drain() | m.Terminate() | m.Discard():"
            )
        }
    ),
    "6: a purge that has failed cannot be repeated": Fault(
        {
            "if not (s.is_responsible or s.ownership is Ownership.PURGING):": (
                "if not s.is_responsible:"
            )
        }
    ),
    "7: a rebalance stops an instance that has woken meanwhile": Fault(
        {"elif leave.only_if_asleep and not s.is_down:": "elif False:"}
    ),
    "8: a release that never served is named in snapshots": Fault(
        {"s.launched += 1": "s.launched += 1; s.version = spec.version"}
    ),
    "the catalog says confirmed while responses go out unconfirmed": Fault(
        {"s.status.epoch if is_confirmed else None": "s.status.epoch"}
    ),
    "a write is confirmed though an older box could not read it": Fault(
        {"if appended.needs_snapshot:": "if False:"}
    ),
    "a response goes out before its entry is in the log": Fault(
        {"if s.passes or (s.is_logged and s.logged >= flush.position):": "if s.passes or s.append:"}
    ),
}


@contextmanager
def put_back(fault):
    """Gives the machine's functions their edited code, for as long as the block lasts."""
    modules = [one for name, one in sys.modules.items() if name.startswith(machine.__package__)]
    sources = {module: inspect.getsource(module) for module in modules}
    edited = {}
    for right, wrong in (fault.edits | {"    check(this.state)\n": ""}).items():
        places = [module for module in modules for _ in range(sources[module].count(right))]
        assert len(places) == 1, f"the machine does not have {right!r} just once"
        edited[places[0]] = edited.get(places[0], sources[places[0]]).replace(right, wrong)
    with pytest.MonkeyPatch.context() as patches:
        for module, source in edited.items():
            for code in filter(inspect.iscode, compile(source, module.__file__, "exec").co_consts):
                patches.setattr(getattr(module, code.co_name), "__code__", code)
        yield
