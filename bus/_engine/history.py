"""`ctx.history`: the messages that a mailbox has handled."""

from postbus._db.statements import Statements
from postbus._engine.context_base import BaseRun
from postbus._model.addressing import M
from postbus._model.declaration import Declaration
from postbus._model.errors import Reject
from postbus._model.message import Message
from postbus._model.rows import Claimed

sql = Statements(__file__)


async def history_of(claim: Claimed, run: BaseRun, kind: type[M]) -> list[M]:
    declaration: Declaration = run.agents[claim.agent]
    if not declaration.has_state:
        raise Reject(f"ctx.history needs a mailbox, and {claim.agent} has none. Declare it as Agent[YourModel].")
    if not (isinstance(kind, type) and issubclass(kind, Message)):
        raise Reject(f"ctx.history takes a subclass of postbus.Message, not {kind!r}.")
    await run.keep_history()
    # An intervention may turn any type into this one.
    rewrites = declaration.chain.sees_incoming
    types = [name for name, each in declaration.routing.types.items() if rewrites or issubclass(each, kind)]
    messages = []
    mailbox = claim.agent, claim.key, claim.message_id, types, claim.tenant
    for row in await run.fetch(sql.mailbox_history, mailbox, may_write=False):
        message, dropped = await declaration.receive(claim._replace(**row), row["payload"], was_handled=True)
        if isinstance(message, kind) and dropped is None:
            messages.append(message)
    return messages
