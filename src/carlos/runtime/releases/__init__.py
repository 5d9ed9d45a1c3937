"""Releases on disk, and their builds."""
