"""Postbus beside other Postgres queues for Python. Each `peer_NAME.py` adapts one of them."""
