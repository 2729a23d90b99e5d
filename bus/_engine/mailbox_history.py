"""Reads back what a mailbox has handled, so that its state need not hold a copy."""

from postbus._engine.steps import Host
from postbus._model.addressing import M
from postbus._model.declaration import Declaration
from postbus._model.errors import Reject
from postbus._model.message import Message
from postbus._model.rows import Claimed

# In a rebuild this message is in the inbox already, and so are later ones.
_HANDLED = """
SELECT m.message_id, m.task_id, m.type, m.topic, m.sender, m.payload
FROM postbus.inbox i JOIN postbus.outbox m USING (message_id)
WHERE i.agent = $1 AND i.key = $2 AND i.ordinal IS NOT NULL AND m.type = ANY ($4) AND i.position < coalesce(
    (SELECT position FROM postbus.inbox WHERE (message_id, agent, key) = ($3, $1, $2)), 9223372036854775807)
ORDER BY i.position
"""


async def read(host: Host, claim: Claimed, kind: type[M]) -> list[M]:
    declaration: Declaration = host.agents[claim.agent]
    if not declaration.has_state:
        raise Reject(f"ctx.history needs a mailbox, and {claim.agent} has none. Declare it as Agent[YourModel].")
    if not (isinstance(kind, type) and issubclass(kind, Message)):
        raise Reject(f"ctx.history takes a subclass of postbus.Message, not {kind!r}.")
    await host.keep_history()
    # An intervention may turn any type into this one.
    rewrites = declaration.chain.sees_incoming
    types = [name for name, each in declaration.routing.types.items() if rewrites or issubclass(each, kind)]
    messages = []
    for row in await host.fetch(_HANDLED, (claim.agent, claim.key, claim.message_id, types), may_write=False):
        message, dropped = await declaration.receive(claim._replace(**row), row["payload"])
        if isinstance(message, kind) and dropped is None:
            messages.append(message)
    return messages
