"""Repairing dead letters: replay, discard and settle."""
