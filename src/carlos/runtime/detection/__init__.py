"""Works out from a project's files how it runs. Each kind of project has its own module."""
