"""Agents that hold conversations: alone, in a hub or in a team."""

from postbus.agents.chat._message import ChatMessage
from postbus.agents.chat._participant import Participant
from postbus.agents.chat._person import Person

__all__ = ["ChatMessage", "Participant", "Person"]
