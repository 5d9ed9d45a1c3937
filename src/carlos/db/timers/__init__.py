"""Instances' timers: their rows on this box, and their status in the catalog."""
