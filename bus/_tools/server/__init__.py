"""The HTTP service behind `postbus serve`. It needs the `server` extra."""
