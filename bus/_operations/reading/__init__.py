"""Listing and following tasks and messages. Nothing here changes the work itself."""
