"""The state machine of one instance: who owns it, what runs, and whether its data is safe.

Read `state` first, then `messages`, then `machine`. Each other module holds one subject: its rules,
and how the outcome of the work that they start is recorded.
"""
