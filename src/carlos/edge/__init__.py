"""The HTTP proxy: takes visitors' requests, asks for the instance, and streams them to its app."""
