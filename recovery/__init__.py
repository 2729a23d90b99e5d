"""Getting jobs going again: the sweeper, replay, explain and rebuild."""
