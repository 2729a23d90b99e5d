"""The messages that move a conversation on. They hold references, never what was said."""

import hashlib

from postbus import Context, Message

# A handler must name a topic. Nobody publishes on this one, so the handler gets only what is sent to it.
SENT_ONLY = "postbus.sent-only"
HUB_TOPICS = "postbus.hub:"  # the ids of a hub's messages begin so too
NO_KEY = "default"  # the bus gives it to all that has no key and no task, and their descendants inherit it


class Turn(Message, name="postbus.Turn"):
    """Asks a participant to speak. In a team the participant sends its reply there, and otherwise returns it."""

    team: str | None = None
    team_key: str | None = None


class TurnOver(Message, name="postbus.TurnOver"):
    """Follows the reply, so that a team goes on even if an intervention dropped that."""

    tokens: int = 0


class Overheard(Message, name="postbus.Overheard"):
    said: str


class CatchUp(Message, name="postbus.CatchUp"):
    """Answered once the participant has observed all that was sent to it before."""


def conversation_key(ctx: Context) -> str:
    """Whose history, memory and MCP sessions a handler uses. With no key, those of its task or its message alone."""
    if ctx.key != NO_KEY or ctx.message_id.startswith(HUB_TOPICS):
        return ctx.key
    return f"{NO_KEY}:{ctx.task_id or ctx.message_id}"


def conversation_of(key: str, name: str) -> str:
    return f"{key}/{name}"


def hub_topic(tenant: str, key: str, name: str) -> str:
    """The key is hashed because it may hold a *, which a topic may not. postbus._chat_hub_topic is the same."""
    owner = f"{tenant}\0{key}" if tenant else key
    return f"{HUB_TOPICS}{hashlib.sha256(owner.encode()).hexdigest()[:16]}/{name}"
