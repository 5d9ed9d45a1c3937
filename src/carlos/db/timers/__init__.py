"""Timer rows, their status objects, and the control socket on which apps set one-shots."""
