"""Gives each key of each tenant its own session with an MCP server, which may keep a page, a shell or a login in it."""

import asyncio
import contextvars
import copy
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

from fastmcp.client import transports
from fastmcp.client.transports import ClientTransport, StdioTransport
from fastmcp.client.transports.config import MCPConfigTransport
from mcp import ClientSession
from pydantic_ai import AbstractToolset
from pydantic_ai.mcp import MCPToolset

from postbus import Context, Reject
from postbus._engine import hosting
from postbus.agents.chat._protocol import conversation_key

MOST_IDLE = 16  # processes of one worker
IDLE_TIME = 600.0  # seconds

_Owner = tuple[str | None, str] | None  # a tenant and a key, or None for all

_ONE_SESSION_EACH = (transports.StreamableHttpTransport, transports.SSETransport, transports.FastMCPTransport)


def for_key(toolset: AbstractToolset[Any], ctx: Context, *, is_shared: bool) -> AbstractToolset[Any]:
    """A copy of an MCP toolset that has not connected. Any other toolset is left as it is."""
    if not isinstance(toolset, MCPToolset):
        return toolset
    transport: ClientTransport = toolset.client.transport
    if isinstance(transport, MCPConfigTransport) and len(transport.config.mcpServers) == 1:
        transport = transport.transport
    if isinstance(transport, StdioTransport):
        owner = None if is_shared else (ctx.tenant, conversation_key(ctx))
        return _with_transport(toolset, hosting.kept_by_worker(ctx, Processes).of(transport, owner))
    if is_shared:
        return toolset
    if not isinstance(transport, _ONE_SESSION_EACH):
        raise Reject(
            f"The MCP toolset {toolset.id!r} has a {type(transport).__name__}, which cannot be opened for each key. "
            "Give each server a toolset with its URL or command or, if it keeps nothing, list it in shared_mcp."
        )
    return _with_transport(toolset, copy.copy(transport))


def _with_transport(toolset: MCPToolset[Any], transport: ClientTransport) -> MCPToolset[Any]:
    own = copy.copy(toolset)
    # The program may hold the original open. pydantic-ai has no public way to copy one without its session.
    vars(own).pop("_enter_lock", None)
    own._running_count, own._exit_stack = 0, None
    own._server_info = own._server_capabilities = own._instructions = None
    own._session_run_context = own._calling_run_contexts = None
    own._cached_tools = own._cached_resources = own._cached_prompts = None
    if own._client_source is None:
        own.client = toolset.client.new()
    else:
        own.client = own._build_client(auth=own._static_auth, headers=own._static_headers)
    own.client.transport = transport
    return own


class Processes:
    """A worker's MCP commands. Each outlives its agent run for a while, so that the key's next turn finds its state."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[tuple[StdioTransport, _Owner], _Process] = WeakValueDictionary()
        self._idle: dict[_Process, asyncio.TimerHandle] = {}  # the longest idle first
        self._stopping: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def of(self, command: StdioTransport, owner: _Owner) -> "_Process":
        return self._known.setdefault((command, owner), _Process(command, self))

    def take(self, process: "_Process") -> None:
        if timer := self._idle.pop(process, None):
            timer.cancel()

    def put_back(self, process: "_Process") -> None:
        self._idle[process] = asyncio.get_running_loop().call_later(IDLE_TIME, self._stop, process)
        while len(self._idle) > (0 if self._is_closed else MOST_IDLE):
            self._stop(next(iter(self._idle)))

    def _stop(self, process: "_Process") -> None:
        self.take(process)
        closing = process.close()  # type: ignore[no-untyped-call]
        process.stopping = task = asyncio.create_task(closing, context=contextvars.Context())
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)

    async def aclose(self) -> None:
        self._is_closed = True
        for process in list(self._known.values()):
            self._stop(process)
        while self._stopping:
            await asyncio.wait(self._stopping)


class _Process(StdioTransport):
    def __init__(self, like: StdioTransport, processes: Processes) -> None:
        super().__init__(like.command, like.args, like.env, like.cwd, like.keep_alive, like.log_file)
        self.stopping: asyncio.Task[None] | None = None
        self._processes = processes
        self._users = 0

    @asynccontextmanager
    async def connect_session(self, **options: Any) -> AsyncGenerator[ClientSession]:
        self._users += 1
        self._processes.take(self)
        try:
            if self.stopping:
                await asyncio.wait([self.stopping])
            async with super().connect_session(**options) as session:
                yield session
        finally:
            self._users -= 1
            if not self._users:
                self._processes.put_back(self)
