"""Releases on disk."""

from carlos.releases.shelf import Shelf, Upload

__all__ = ["Shelf", "Upload"]
