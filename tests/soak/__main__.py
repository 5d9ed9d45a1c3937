"""Runs each soak in turn, and prints what it counted."""

import argparse
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.soak import box, cgroups_2, customers, fleet, lost_disk, suspension


def soak_a_box(directory, options):
    cycles = options.cycles
    counts = box.Soak(directory, cycles, 8, max(1, cycles // 40), options.seed).run()
    return counts, box.failures(counts)


def soak_a_fleet(directory, options):
    soak = fleet.Soak(directory, options.cycles, sleepers=12, seed=options.seed)
    return soak.run(), soak.failures


def lose_disks(setting, directory, options):
    soak = lost_disk.Soak(directory, setting, options.losses, options.seed)
    return soak.run(), soak.failures


SOAKS = {
    "box": soak_a_box,
    "fleet": soak_a_fleet,
    "suspension": suspension.soak,
    "customers": customers.soak,
    "cgroups-2": cgroups_2.soak,
    "box-disk": partial(lose_disks, lost_disk.Alone),
    "fleet-disk": partial(lose_disks, lost_disk.InAFleet),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--losses", type=int, default=500, help="for box-disk and fleet-disk")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=SOAKS)
    options = parser.parse_args()
    for name in [options.only] if options.only else SOAKS:
        directory, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
        print(f"{name}: running in {directory}, which is kept if the soak fails", flush=True)
        counts, failures = SOAKS[name](directory, options)
        counts["seconds"] = round(time.monotonic() - began)
        for what, number in sorted(counts.items()):
            print(f"{what:48}{number:8,}")
        if failures:
            sys.exit("\n".join(["failed:", *failures]))
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
