"""The console: pages rendered on the box, from the same operations as the API's."""
