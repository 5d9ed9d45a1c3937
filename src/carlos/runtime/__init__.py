"""Turns a blueprint into processes, by the app contract."""
