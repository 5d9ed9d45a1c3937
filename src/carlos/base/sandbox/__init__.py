"""What a process does to itself before it becomes a member's code. Standard library only."""
