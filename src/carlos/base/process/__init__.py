"""Members' processes: launch, isolation, limits, readiness, supervision and stop."""
