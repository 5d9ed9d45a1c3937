"""Members' processes: launch, readiness, supervision and stop."""

from carlos.process.interface import Process, Server, StartFailed, exit_in_words
from carlos.process.launcher import Launch, Launcher
from carlos.process.readiness import until_ready
from carlos.process.server import SocketServer
from carlos.process.supervisor import Supervisor

__all__ = [
    "Launch",
    "Launcher",
    "Process",
    "Server",
    "SocketServer",
    "StartFailed",
    "Supervisor",
    "exit_in_words",
    "until_ready",
]
