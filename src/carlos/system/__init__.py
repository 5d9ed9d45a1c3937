"""The machine under the box: clocks, tasks, files and SQLite."""
