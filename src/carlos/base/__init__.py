"""Mechanisms that hold no rule of the product: files, tasks, jobs, HTTP and processes."""
