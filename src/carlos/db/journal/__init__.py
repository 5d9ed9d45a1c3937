"""What happened to each instance: the box's events, and the app's output."""
