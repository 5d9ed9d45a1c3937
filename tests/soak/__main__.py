"""Runs the soak of a single box and then that of a fleet, and prints what each counted."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.soak import box, fleet


def soak_a_box(directory, cycles, seed):
    counts = box.Soak(directory, cycles, 8, max(1, cycles // 40), seed).run()
    return counts, box.failures(counts)


def soak_a_fleet(directory, cycles, seed):
    soak = fleet.Soak(directory, cycles, sleepers=12, seed=seed)
    return soak.run(), soak.failures


SOAKS = {"box": soak_a_box, "fleet": soak_a_fleet}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=SOAKS)
    options = parser.parse_args()
    for name in [options.only] if options.only else SOAKS:
        directory, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
        print(f"{name}: running in {directory}, which is kept if the soak fails", flush=True)
        counts, failures = SOAKS[name](directory, options.cycles, options.seed)
        counts["seconds"] = round(time.monotonic() - began)
        for what, number in sorted(counts.items()):
            print(f"{what:48}{number:8,}")
        if failures:
            sys.exit("\n".join(["failed:", *failures]))
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
