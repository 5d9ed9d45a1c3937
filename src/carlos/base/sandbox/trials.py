"""A test app for `carlos doctor`: it tries to reach some decoys, and prints what was refused."""

import json
import os
import resource
import socket
import sys
from collections.abc import Callable
from pathlib import Path


def main(decoys: Path, pid: int, port: int) -> None:
    trials: dict[str, Callable[[], object]] = {
        "files": (decoys / "file").read_bytes,
        "file modes": lambda: (decoys / "file").chmod(0o600),
        "environments": Path(f"/proc/{pid}/environ").read_bytes,
        "signals": lambda: os.kill(pid, 0),
        "resource limits": lambda: resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0)),
        "unix sockets": lambda: socket.socket(socket.AF_UNIX).connect(str(decoys / "socket")),
        "command lines": Path(f"/proc/{pid}/cmdline").read_bytes,
        "local ports": lambda: socket.create_connection(("127.0.0.1", port), 5),
    }
    print(json.dumps({name: _is_refused(trial) for name, trial in trials.items()}))


def _is_refused(trial: Callable[[], object]) -> bool:
    try:
        trial()
    except OSError:
        return True
    return False


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
