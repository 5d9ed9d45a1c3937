"""Nothing else in `make test` runs the benchmarks, so a rename in the source could break one."""

import pkgutil
from importlib import import_module

import pytest

import bench

NAMES = [one.name for one in pkgutil.iter_modules(bench.__path__) if not one.ispkg]
NAMES.remove("__main__")


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_loads(name):
    assert callable(import_module(f"bench.{name}").main)
