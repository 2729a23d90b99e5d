"""Erasing a tenant."""
