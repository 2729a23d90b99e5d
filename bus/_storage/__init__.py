"""Connections to Postgres, and the rows that cross them."""
