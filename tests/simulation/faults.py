"""Known faults, each as an edit that puts it back into the machine's source.

The machine's own invariants are switched off, so only the ledger can find a fault.
"""

import inspect
from typing import NamedTuple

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
            "self._refuse_for_lack_of_a_snapshot(error)": (
                "if any(map(_is_part_of_leaving, s.requests)):\n"
                "            s.captured, s.copy, s.job_retry = s.local, Copy.SOUND if work.at_rest "
                "else s.copy, None\n"
                "        self._refuse_all(m.Replace, error)"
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
                "case m.Close():\n                s.job = work\n"
                "            case m.Drain() | m.Terminate() | m.Discard():"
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
        {
            "                s.launched += 1\n": (
                "                s.launched += 1\n                s.version = spec.version\n"
            )
        }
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


def step_with(fault):
    source = inspect.getsource(machine)
    for right, wrong in (fault.edits | {"    check(this.s)\n": ""}).items():
        assert source.count(right) == 1, f"the machine no longer has {right!r}"
        source = source.replace(right, wrong)
    exec(source, namespace := {})
    return namespace["step"]
