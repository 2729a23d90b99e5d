"""`postbus demo`: a content workshop that survives a killed worker and an outage."""
