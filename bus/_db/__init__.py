"""Connections to Postgres, and named statements."""
