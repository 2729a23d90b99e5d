"""Model-backed agents on pydantic-ai, whose model requests and tool calls are steps."""

from importlib.util import find_spec

if find_spec("pydantic_ai") is None:
    raise ModuleNotFoundError("Assistants need an extra: pip install '/path/to/clone[assistant]'", name="pydantic_ai")

from postbus.agents.assistant._assistant import Assistant
from postbus.agents.assistant._durability import Durability
from postbus.agents.assistant._scope import current_context, durably, idempotency_key
from postbus.agents.assistant._selector import choose_speaker

__all__ = ["Assistant", "Durability", "choose_speaker", "current_context", "durably", "idempotency_key"]
