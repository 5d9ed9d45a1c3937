"""Members' processes: launch, isolation, limits, readiness, supervision and stop."""

from carlos.process.attached import Attached, Relay
from carlos.process.cgroups import NO_LIMITS, Cgroups, Limits
from carlos.process.child import Child
from carlos.process.interface import Place, Process, Server, StartFailed, run_to_success
from carlos.process.isolation import Access, Isolation, hint_at_refusal
from carlos.process.launcher import Confinement, Environment, Launch, Launcher, in_shell
from carlos.process.ledger import Ledger
from carlos.process.readiness import until_ready
from carlos.process.server import SocketServer
from carlos.process.supervisor import Supervisor
from carlos.process.template import Template

__all__ = [
    "NO_LIMITS",
    "Access",
    "Attached",
    "Cgroups",
    "Child",
    "Confinement",
    "Environment",
    "Isolation",
    "Launch",
    "Launcher",
    "Ledger",
    "Limits",
    "Place",
    "Process",
    "Relay",
    "Server",
    "SocketServer",
    "StartFailed",
    "Supervisor",
    "Template",
    "hint_at_refusal",
    "in_shell",
    "run_to_success",
    "until_ready",
]
