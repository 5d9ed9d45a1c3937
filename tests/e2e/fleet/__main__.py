"""`make fleet`: three boxes, three etcd members and MinIO on loopback, until Ctrl-C."""

import signal
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tests.support.box import CARLOS
from tests.support.fleet import Fleet

COUNTER = Path(__file__).parents[3] / "examples/counter/app.py"

signal.signal(signal.SIGTERM, signal.default_int_handler)
with (
    tempfile.TemporaryDirectory(prefix="fleet-") as root,
    closing(Fleet(Path(root), members=3)) as fleet,
    suppress(KeyboardInterrupt),
):
    first, *_ = boxes = fleet.start_all("abc", idle="30s")
    first.cli("deploy", COUNTER, "--app", "counter")
    for name in ("two", "three"):
        first.cli("instances", "create", "--host", f"{name}.localhost")
    print(first.cli("fleet", "list"))
    for box in boxes:
        print(f"{box.name}: curl http://counter.localhost:{box.port}/    (pid {box.process.pid})")
    print(f"\nexport CARLOS_DATA={first.data}    # commands go to box a; b and c are beside it")
    print("export", *(f"{name}={value}" for name, value in fleet.minio.env.items()))
    print("A fourth box:", *CARLOS, "serve --data", Path(root, "d"), "--idle 30s \\")
    print("  --listen 127.0.0.1:0 --console-listen 127.0.0.1:0", *fleet.options("d"))
    print(f"The logs are in {root}. Ctrl-C stops it all, and deletes that.", flush=True)
    signal.pause()
