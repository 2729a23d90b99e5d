"""Runs AutoGen's agents and teams on Postbus, so that they survive crashes."""

from importlib.util import find_spec

if find_spec("autogen_agentchat") is None:
    raise ModuleNotFoundError(
        "The AutoGen runtime needs an extra: pip install '/path/to/clone[autogen]'", name="autogen_agentchat"
    )

from postbus.agents.autogen._model_calls import intercept_models
from postbus.agents.autogen._plain_runs import StateLossWarning
from postbus.agents.autogen._replies import ReplyCut
from postbus.agents.autogen._runtime import DurableRuntime
from postbus.agents.autogen._spans import intercept_spans
from postbus.agents.autogen._tenants import current_tenant, for_tenant
from postbus.agents.autogen._tool_calls import intercept_tools
from postbus.agents.autogen._wrappers import durable_model, durable_tool, durable_workbench

intercept_models()
intercept_tools()
intercept_spans()

__all__ = [
    "DurableRuntime",
    "ReplyCut",
    "StateLossWarning",
    "current_tenant",
    "durable_model",
    "durable_tool",
    "durable_workbench",
    "for_tenant",
]
