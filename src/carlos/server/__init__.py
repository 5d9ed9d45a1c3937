"""Puts the parts together, and owns the listeners, the signals and the order of start and stop."""
