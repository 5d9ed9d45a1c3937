"""The snapshot format, and all slow work on data. It blocks, so the box runs it in jobs."""
