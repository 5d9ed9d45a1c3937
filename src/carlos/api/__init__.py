"""The HTTP API under /v1. Routes only translate; the work is in `operations`."""

from carlos.api.application import create_api

__all__ = ["create_api"]
