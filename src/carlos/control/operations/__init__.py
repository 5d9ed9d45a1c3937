"""The operations behind the API.

Each takes the box and its caller, and checks its input before it changes anything.
"""
