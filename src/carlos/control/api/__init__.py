"""The HTTP API under /v1. Routes only translate; the work is in `operations`."""
