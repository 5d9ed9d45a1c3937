"""The box's code for Django projects. It runs in the app, on the project's own Python."""
