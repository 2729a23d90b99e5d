"""A new task that reuses the work of another up to a step."""
