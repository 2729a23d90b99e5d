"""Agents' state: rebuild, export, import and backfill."""
