"""The state machine of one instance: who owns it, what runs, and whether its data is safe.

Read `state` first, then `messages`, then `machine`.
"""
