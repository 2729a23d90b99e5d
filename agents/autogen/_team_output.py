"""What a team says, on its way to whoever runs the team."""

import asyncio
from contextvars import ContextVar
from typing import Any

from autogen_agentchat.messages import BaseChatMessage, ModelClientStreamingChunkEvent, StopMessage
from autogen_agentchat.teams import BaseGroupChat
from autogen_agentchat.teams._group_chat._events import GroupChatTermination, SerializableException

_SHOW_DELAY = 0.05  # how long a chat message waits for its turn to end, and so to be stored before it is seen

handler_output: ContextVar["HandlerOutput | None"] = ContextVar("postbus_autogen_output", default=None)


class Output(asyncio.Queue[Any]):
    """Stands in for a team's output queue."""

    def __init__(self, team: BaseGroupChat) -> None:
        super().__init__()
        self.topic = team._output_topic_type
        self.has_begun = False
        self.has_ended = False
        self.unhandled = 0  # counts the messages that the team has yet to handle
        self.error: Exception | None = None
        self._manager_name = team._group_chat_manager_name

    async def put(self, item: Any) -> None:
        if current := handler_output.get():
            current.add(self, item)
        else:
            self.show(item)

    def show(self, item: Any) -> None:
        self.has_ended |= isinstance(item, GroupChatTermination)
        self.put_nowait(item)

    def end_if_idle(self) -> None:
        """A team that has nothing left to do, as after a dropped message, ends as it would on its own runtime."""
        if self.has_begun and not self.unhandled:
            self.end()

    def end(self) -> None:
        if not self.has_ended:
            stop = StopMessage(content="The group chat is stopped.", source=self._manager_name)
            error = SerializableException.from_exception(self.error) if self.error else None
            self.show(GroupChatTermination(message=stop, error=error))

    def clear(self) -> None:
        """Readies the output of a nested team, whose turn is over, for its next."""
        self.has_begun = self.has_ended = False
        while not self.empty():
            self.get_nowait()


class HandlerOutput:
    """What one handler puts out. Events show at once, for someone may have to answer them before it can end."""

    def __init__(self) -> None:
        self.kept: list[Any] = []  # the items to store with the handler's step
        self._held: list[tuple[Output, Any]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._is_final = False

    def add(self, output: Output, item: Any) -> None:
        if not isinstance(item, ModelClientStreamingChunkEvent):
            self.kept.append(item)
        self._held.append((output, item))
        if self._is_final or isinstance(item, GroupChatTermination):
            self.hold()
        elif not isinstance(item, BaseChatMessage):
            self.release()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SHOW_DELAY, self.release)

    def hold(self) -> None:
        """Shows nothing more until `release`."""
        self._is_final = True
        self._stop_timer()

    def release(self) -> None:
        self._stop_timer()
        held, self._held = self._held, []
        for output, item in held:
            output.show(item)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
