"""Alembic revisions of the `postbus` schema."""
