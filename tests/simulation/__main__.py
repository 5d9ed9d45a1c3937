"""Runs seeded histories. `make soak` runs 100,000, and `--seed N --histories 1` prints one."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from carlos.model.instance import machine, step
from carlos.model.instance.state import COPY_CHANGES, OWNERSHIP_CHANGES, PROCESS_CHANGES
from tests.simulation.history import History
from tests.simulation.ledger import Violation

BATCH = 1000


def run_watching_rules(seeds):
    """The violations by seed, and the rules and changes of state that never fired."""
    rules, changed = list(machine.RULES), step._changed
    tables = OWNERSHIP_CHANGES, PROCESS_CHANGES, COPY_CHANGES
    unfired = {rule.__name__ for rule in rules} | {f"{a} to {b}" for one in tables for a, b in one}

    def watch(place, rule):
        def watched(this):
            before = dict(vars(this.state)), len(this.effects)
            rule(this)
            if (vars(this.state), len(this.effects)) != before:
                unfired.discard(rule.__name__)
                machine.RULES[place] = rule

        return watched

    def watch_change(before, after, allowed):
        unfired.discard(f"{before} to {after}")
        return changed(before, after, allowed)

    machine.RULES[:], step._changed = map(watch, range(len(rules)), rules), watch_change
    violations = {}
    try:
        for seed in seeds:
            try:
                History(seed).run()
            except Violation as violation:
                violations[seed] = str(violation)
    finally:
        machine.RULES[:], step._changed = rules, changed
    return violations, unfired


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--histories", type=int, default=100_000)
    options = parser.parse_args()
    if options.histories == 1:
        (history := History(options.seed)).run()
        return print(history.told(lines=len(history.trace)))
    seeds = range(options.seed, options.seed + options.histories)
    with ProcessPoolExecutor() as pool:
        batches = [seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH)]
        results = list(pool.map(run_watching_rules, batches))
    violations = {seed: text for found, _ in results for seed, text in found.items()}
    unfired = sorted(set.intersection(*(unfired for _, unfired in results)))
    print(
        *list(violations.values())[:1],
        *(t.partition("\n")[0] for t in violations.values()),
        sep="\n",
    )
    print(f"{len(seeds):,} histories, {len(violations)} with a violation")
    print(f"never fired: {', '.join(unfired) or 'nothing'}")
    return sys.exit("add those seeds to tests/simulation/failed_seeds.txt" if violations else 0)


if __name__ == "__main__":
    main()
