"""The rules and records of the product. Nothing here does I/O or reads a clock."""
