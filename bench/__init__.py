"""Benchmarks. Run them with `python -m bench [NAME...]`."""
