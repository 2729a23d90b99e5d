"""`postbus demo`: runs the agents of `agents/_demo` through a killed worker and an outage."""
