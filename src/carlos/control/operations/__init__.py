"""The verbs. Each takes the box and its caller, checks its input, and only then changes things."""
