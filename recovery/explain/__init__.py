"""Reading what happened in a task, and why it has not completed."""
