"""What a replay must know of tasks: their trees, their halts and their undo messages."""
