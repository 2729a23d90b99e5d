"""Joins the parts of a task: named ones, a number of them, or a quorum."""

from postbus.agents.coordinator._agent import Coordinator, Joined

__all__ = ["Coordinator", "Joined"]
