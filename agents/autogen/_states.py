"""Keeps the core agents in memory in step with their stored states, which other workers also write."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from autogen_core import Agent

from postbus import DeclarationError
from postbus._engine.hosting import HostedRun
from postbus.agents.autogen._holdings import Holdings, Kept, Turn
from postbus.agents.autogen._internals import defines, is_part_of_team, keeps_state, load_into
from postbus.agents.autogen._keeper import Keeper
from postbus.agents.autogen._objects import attributes
from postbus.agents.autogen._values import Codec, dumps


@dataclass
class _Copy:
    tenant: str
    holdings: Holdings
    first: str = "null"  # the state that the agent was built with
    held: str | None = None  # the agent's state in memory; None if a handler may have left it half changed
    handlers: int = 0
    is_uncommitted: Callable[[], Awaitable[bool]] | None = None  # of the last handler here


class States:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._copies: dict[int, _Copy] = {}  # by object, as each tenant has its own agent for an AgentId
        self._of_instances: dict[int, object] = {}  # what the agents that were registered as instances hold

    async def add(self, agent: Agent, tenant: str, outside: Mapping[int, object] | None) -> None:
        """`outside` is what existed before its factory was called, and None for an instance."""
        if id(agent) in self._copies and self._copies[id(agent)].tenant != tenant:
            raise DeclarationError(f"One object cannot be the agent {agent.id} of two tenants. Make one for each.")
        # A team that is started by its own `run` ends with its process, and until then holds all in memory.
        roots: dict[str, object] = {} if is_part_of_team(agent) else {"self": agent}
        if outside is None:
            holdings = await Holdings.of(self._codec, roots, self._of_instances, follows_closures=False)
            self._of_instances |= {id(value): value for value in attributes(agent).values()}
        else:
            holdings = await Holdings.of(self._codec, roots, outside)
        copy = _Copy(tenant, holdings)
        copy.first = copy.held = await self._saved(agent, {})
        self._copies[id(agent)] = copy

    def first(self, agent: Agent) -> str:
        return self._copies[id(agent)].first

    def keeper(self, agent: Agent) -> Keeper:
        return Keeper(self._codec, agent, self._copies[id(agent)].holdings)

    def is_busy(self, agent: Agent) -> bool:
        return self._copies[id(agent)].handlers > 0

    async def catch_up(self, agent: Agent, read: Callable[[], Awaitable[str | None]]) -> None:
        """Loads the stored state, unless a handler in this process has the agent, or has yet to commit."""
        copy = self._copies[id(agent)]
        before, last = copy.held, copy.is_uncommitted
        if not copy.handlers and not (before and last and await last()):
            stored = await read()
            if not copy.handlers and copy.is_uncommitted is last and copy.held == before:
                copy.is_uncommitted = None
                await self._refresh(agent, stored)

    async def _refresh(self, agent: Agent, stored: str | None) -> None:
        copy = self._copies[id(agent)]
        if (wanted := stored or copy.first) != copy.held:
            copy.held = None
            saved, kept = split(wanted)
            await copy.holdings.restore(kept)
            if keeps_state(agent) and saved is not None:
                await load_into(agent, self._codec.decode(saved))
            copy.held = wanted

    @asynccontextmanager
    async def changing(self, agent: Agent, stored: str | None, run: HostedRun) -> AsyncIterator[Turn]:
        """Unless `save` is called inside, the next use loads the stored state again."""
        copy = self._copies[id(agent)]
        copy.handlers += 1
        try:
            await self._refresh(agent, stored)
            copy.held, copy.is_uncommitted = None, run.claim_check()
            async with copy.holdings.turn(agent) as turn:
                yield turn
        finally:
            copy.handlers -= 1

    async def save(self, agent: Agent, turn: Turn | None = None) -> str:
        copy = self._copies[id(agent)]
        await copy.holdings.take(turn)
        copy.held = text = await self._saved(agent, copy.holdings.kept)
        return text

    async def replace(self, agent: Agent, state: Mapping[str, Any], stored: str | None) -> str:
        """What the agent's save_state leaves out stays as it is stored."""
        copy = self._copies[id(agent)]
        copy.held = None
        await copy.holdings.restore(split(stored or "null")[1])
        await load_into(agent, state)
        return await self.save(agent)

    async def _saved(self, agent: Agent, kept: Kept) -> str:
        saved = None
        if defines(agent, "save_state"):
            saved = self._codec.encode(dict(await agent.save_state()), f"The state of {agent.id}")
        return joined(saved, kept)


def split(state: str) -> tuple[Any, Kept]:
    """What the agent's save_state returned, encoded, and what is kept beside it."""
    tree = json.loads(state)
    return (tree["saved"], tree["held"]) if isinstance(tree, dict) and tree.get("$") == "held" else (tree, {})


def joined(saved: Any, kept: Kept) -> str:
    return dumps({"$": "held", "saved": saved, "held": kept} if kept else saved)
