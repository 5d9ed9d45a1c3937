"""Releases on disk, and their builds."""

from carlos.releases.builder import Builder
from carlos.releases.shelf import Shelf, Upload

__all__ = ["Builder", "Shelf", "Upload"]
