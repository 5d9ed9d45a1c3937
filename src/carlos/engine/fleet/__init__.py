"""This box as one of several: its lease, who owns what, and the link to the others."""
