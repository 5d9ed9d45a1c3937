"""Builds the parts, and owns their tasks, the signals and the order of shutdown."""
