"""Publishing, the worker, and what a handler runs on."""
