"""Policy and shapes. Pure: no I/O, and time is always an argument."""
