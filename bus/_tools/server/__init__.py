"""The HTTP service behind `postbus serve` and `postbus.server`. It needs the `server` extra."""
