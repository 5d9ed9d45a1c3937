"""The `carlos` command: a client of the API, with a module per verb."""
