"""What each instance used, for usage and bills, and its recent history, for replays."""
