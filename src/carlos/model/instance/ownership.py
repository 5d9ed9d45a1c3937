"""Hands an instance over to another box, or deletes it."""

from carlos.model.errors import Closed
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy, Ownership
from carlos.model.instance.step import Step
from carlos.model.lifecycle import State
from carlos.model.records import LastGood


def finish_ownership(step: Step) -> None:
    s = step.state
    match s.ownership:
        case Ownership.OWNED:
            pass
        case Ownership.LEAVING if not s.asked(m.Leave):
            step.ownership_to(Ownership.OWNED)
        case Ownership.LEAVING if s.is_idle and s.is_safe:
            step.ownership_to(Ownership.RELEASING)
            s.commit = step.begin(m.Disown())
        case Ownership.RELEASED if not s.job:
            s.job = step.begin(m.Discard())
        case Ownership.DELETING | Ownership.KEPT if s.is_down and not s.commit:
            has_tried = s.job_retry or (s.is_copy_known and s.copy is Copy.DAMAGED)
            if has_tried or (s.is_copy_known and s.captured == s.local):
                _keep(step)
            else:
                s.awaits_survey = s.awaits_survey and not s.requests
        case Ownership.PURGING if s.is_idle and s.asked(m.Delete):
            s.job = step.begin(m.Purge())
        case Ownership.FENCED:
            step.refuse_all(m.Delete, Closed())
            step.refuse_all(m.Leave, Closed())
            if s.is_idle:
                step.ownership_to(Ownership.GONE)


def record_deletion(step: Step, request: m.Delete) -> None:
    s = step.state
    if not (s.is_responsible or s.ownership is Ownership.PURGING):
        step.refuse(request, Closed())
    elif request.purge:
        step.ownership_to(Ownership.PURGING)
    elif s.ownership is not Ownership.KEPT and not isinstance(s.job, m.Purge):
        step.ownership_to(Ownership.DELETING)


def continue_leaving(step: Step, leave: m.Leave) -> None:
    s = step.state
    if s.ownership is Ownership.KEPT:
        step.reply(leave, result=False)
    elif s.ownership is not Ownership.OWNED:
        pass
    elif leave.only_if_asleep and not s.is_down:
        step.reply(leave, result=False)
    elif s.process is not State.WAKING and all(
        one is leave or (isinstance(one, m.Enter | m.Flush) and not one.is_granted)
        for one in s.requests
    ):
        step.ownership_to(Ownership.LEAVING)


def _keep(step: Step) -> None:
    s = step.state
    if s.ownership is Ownership.DELETING:
        step.ownership_to(Ownership.KEPT)
        s.last_good = s.recorded_last_good = LastGood()
        s.declared = s.wanted = s.spec = s.last_good_on_crash = s.failure = None
    for request in s.asked(m.Delete):
        step.reply(request, result=True)
