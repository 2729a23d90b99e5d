"""Teams that are given the runtime, and started by their own `run`. Their manager and members are core agents.

On a runtime of its own, a team's `run` returns once all its messages are handled. Here it returns at the manager's
last word, so whatever is asked of the team next waits for the rest.
"""

import asyncio
import logging
import warnings
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from autogen_agentchat.teams._group_chat._base_group_chat_manager import BaseGroupChatManager
from autogen_agentchat.teams._group_chat._events import GroupChatReset, GroupChatStart, GroupChatTermination
from autogen_core import Agent, CancellationToken, TopicId

from postbus import DeclarationError
from postbus.agents.autogen._scope import current_scope
from postbus.agents.autogen._tenants import current_tenant

log = logging.getLogger("postbus")

_POLL = 0.01


class StateLossWarning(RuntimeWarning):
    """A crash would lose a team's run, as it was not started with run_team."""


class PlainRuns:
    def __init__(self, is_busy: Callable[[str], Awaitable[bool]], strict: bool) -> None:
        """`is_busy` tells whether the team with that id has messages left that this process will handle."""
        self._is_busy = is_busy
        self._strict = strict
        self._tokens: dict[str, CancellationToken | None] = {}  # by team id; None once its run has ended
        self._tenants: dict[str, str | None] = {}  # by team id

    async def before_request(self, agent: Agent, message: object, token: CancellationToken) -> None:
        self._require_own(team := agent.id.key)
        if isinstance(message, GroupChatReset):
            await self._settle(team)
        elif isinstance(message, GroupChatStart):
            self._warn()
            self._tenants[team] = current_tenant()
            await self._settle(team)
            self._tokens[team] = token
            if isinstance(agent, BaseGroupChatManager):  # a cancelled or failed run has left these behind
                agent._active_speakers.clear()
                while not agent._output_message_queue.empty():
                    agent._output_message_queue.get_nowait()

    def note_published(self, message: object, topic: TopicId) -> None:
        if isinstance(message, GroupChatTermination) and topic.source in self._tokens:
            self._tokens[topic.source] = None

    async def before_state(self, key: str) -> None:
        """A state that is asked for in mid-run is given as it is."""
        self._require_own(key)
        if key in self._tokens and ((token := self._tokens[key]) is None or token.is_cancelled()):
            await self._settle(key)

    def _require_own(self, team: str) -> None:
        """A team's members are the same objects under every tenant."""
        if self._tenants.get(team, tenant := current_tenant()) != tenant:
            raise DeclarationError(
                "This team has run for another tenant, or for none, and its members remember that. Build a team for "
                "each tenant, and make all its calls inside `with for_tenant(...)`."
            )

    async def _settle(self, team: str) -> None:
        scope = current_scope()
        if team not in self._tokens or (scope and scope.agent and scope.agent.key == team):
            return
        with scope.run.lending_slot() if scope else nullcontext():
            while await self._is_busy(team):
                await asyncio.sleep(_POLL)

    def _warn(self) -> None:
        text = (
            "This team was started by its own run or run_stream, so a crash loses the whole run. "
            "Start it with runtime.run_team, or build it without runtime= if it runs inside an agent or a tool."
        )
        if self._strict:
            raise DeclarationError(f"{text} The runtime has strict=True, and so refuses it.")
        log.warning("%s", text)
        warnings.warn(text, StateLossWarning, stacklevel=2)
