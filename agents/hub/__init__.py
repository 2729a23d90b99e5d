"""A room in which participants overhear each other."""

from postbus.agents.hub._hub import Hub

__all__ = ["Hub"]
