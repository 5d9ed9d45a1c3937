"""What happens by itself: instances wake and sleep, are saved, get ticks, and move in a fleet."""
