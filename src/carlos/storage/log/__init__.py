"""The log: every change to an awake instance's files, put in the store as it happens.

An entry holds the pieces that have changed since the entry before. Entries form chains. The first
of a chain builds on a snapshot, and each awake period begins a chain of its own.
"""
