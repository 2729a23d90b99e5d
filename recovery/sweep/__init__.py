"""The sweeper: evictions, timed chores, samples and retention."""
