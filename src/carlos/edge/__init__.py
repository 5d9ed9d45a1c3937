"""The front of the box: takes visitors' requests through a door and streams them to the app."""
