"""Runs the named benchmarks, or all of them.

A benchmark is a module of this package with a `main()` that prints its figures and raises
`BenchError` if it cannot be trusted or misses its target.
"""

import importlib
import pkgutil
import sys

import bench
from bench.support import BenchError


def main(names: list[str]) -> int:
    known = [
        module.name
        for module in pkgutil.iter_modules(bench.__path__)
        if not module.ispkg and not module.name.startswith("_")
    ]
    if unknown := [name for name in names if name not in known]:
        print(f"no benchmark {unknown[0]!r}; choose from {', '.join(known)}", file=sys.stderr)
        return 2
    status = 0
    for name in names or known:
        try:
            importlib.import_module(f"bench.{name}").main()
        except BenchError as error:
            print(f"{name}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
