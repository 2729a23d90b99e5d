"""The worker: it claims deliveries, runs their handlers and commits what they did."""
