"""Releases on disk, and their builds."""

from carlos.releases.builder import Builder
from carlos.releases.depot import RELEASES, fetch_release, send_release
from carlos.releases.shelf import Shelf, Upload

__all__ = ["RELEASES", "Builder", "Shelf", "Upload", "fetch_release", "send_release"]
