"""Members' processes: launch, readiness, supervision and stop."""

from carlos.process.attached import Attached, Relay
from carlos.process.interface import (
    Place,
    Process,
    Server,
    StartFailed,
    exit_in_words,
    run_to_success,
)
from carlos.process.launcher import Environment, Launch, Launcher, in_shell
from carlos.process.privileges import make_children_heed_modes
from carlos.process.readiness import until_ready
from carlos.process.server import SocketServer
from carlos.process.supervisor import Supervisor

__all__ = [
    "Attached",
    "Environment",
    "Launch",
    "Launcher",
    "Place",
    "Process",
    "Relay",
    "Server",
    "SocketServer",
    "StartFailed",
    "Supervisor",
    "exit_in_words",
    "in_shell",
    "make_children_heed_modes",
    "run_to_success",
    "until_ready",
]
