"""The HTTP API under /v1. Routes only translate; the work is in `operations`."""

from carlos.api.application import create_api
from carlos.api.clients import NamingClients

__all__ = ["NamingClients", "create_api"]
