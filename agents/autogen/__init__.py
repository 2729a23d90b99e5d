"""Runs AutoGen's agents and teams on Postbus, so that they survive crashes."""

from importlib.util import find_spec

if find_spec("autogen_agentchat") is None:
    raise ModuleNotFoundError(
        "The AutoGen runtime needs an extra: pip install '/path/to/clone[autogen]'", name="autogen_agentchat"
    )

from postbus.agents.autogen._durable_model import durable_model
from postbus.agents.autogen._durable_tools import durable_tool, durable_workbench
from postbus.agents.autogen._loss import StateLossWarning
from postbus.agents.autogen._runtime import DurableRuntime

__all__ = ["DurableRuntime", "StateLossWarning", "durable_model", "durable_tool", "durable_workbench"]
