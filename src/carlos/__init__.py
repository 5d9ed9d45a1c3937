"""A self-hosted, scale-to-zero host for small web apps."""

__version__ = "0.1.0"
