"""Turns a run spec into processes, as the app contract describes them."""
