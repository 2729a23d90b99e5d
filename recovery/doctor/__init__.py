"""Checks of a server, its schema and its subscriptions."""
