"""Suspends gunicorn with three workers again and again, each time for longer than its timeout."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.box import Box
from tests.support.waiting import until

WHEELS = Path(__file__).parents[2] / ".tools/wheels"
INSTANCES, TIMEOUT = 25, 4
APP = "def app(environ, start):\n    start('200 OK', [])\n    return [b'hello']"


def soak(directory, options):
    box = Box(directory, "1s", env={"UV_OFFLINE": "1", "UV_FIND_LINKS": str(WHEELS)}).start()
    files = {"hello.py": APP, "requirements.txt": "gunicorn", "carlos.toml": 'sleep = "suspend"'}
    web = f"gunicorn hello:app --workers 3 --timeout {TIMEOUT} --bind 127.0.0.1:$PORT"
    hosts, counts = [f"{number}.localhost" for number in range(INSTANCES)], Counter()

    def cycle(host):
        answers = []
        for _ in range(-(-options.cycles // INSTANCES)):
            time.sleep(1)
            until(lambda: time.sleep(0.2) or box.instance(host)["suspended"], timeout=120)
            time.sleep(TIMEOUT + 1)
            answers += [box.request("POST", "/", "body", host=host).body for _ in range(3)]
        return answers

    try:
        box.cli("deploy", box.project(web=web, files=files), "--app", "app", "--no-instance")
        for host in hosts:
            box.call("PUT", f"/apps/app/instances/{host}", json={"wait": True})
        with ThreadPoolExecutor(INSTANCES) as pool:
            answers = [answer for some in pool.map(cycle, hosts) for answer in some]
        counts["workers that gunicorn killed"] = len(box.json("logs", "--grep", "WORKER TIMEOUT"))
    finally:
        box.stop()
    counts["requests"], counts["resumes"] = len(answers), box.log.count("s, resumed")
    counts["failed requests"] = sum(answer != b"hello" for answer in answers)
    failures = [
        what for what in ("failed requests", "workers that gunicorn killed") if counts[what]
    ]
    return counts, failures + ["too few resumes"] * (counts["resumes"] < options.cycles)
