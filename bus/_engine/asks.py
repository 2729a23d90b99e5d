"""`ctx.ask`: a request, and the wait for its reply."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from postbus._engine.names import old_digest
from postbus._engine.retrace import sites
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.requests import ask_digest, is_same_request
from postbus._engine.retrace.whereabouts import is_in_a_block
from postbus._engine.waits import Waits, WaitTimedOut
from postbus._model.addressing import Recipient
from postbus._model.errors import AskFailed
from postbus._model.message import Message
from postbus._model.replies import decode_reply, expected_reply
from postbus._model.rows import MessageRow


@dataclass(frozen=True)
class Ask:
    request: MessageRow
    message: Message
    to: Recipient
    name: str | None
    timeout: float | None
    returns: Any

    async def reply(self, waits: Waits, branch: Branch, site: str, refusal: str | None, agents: dict[str, Any]) -> Any:
        request, message, name = self.request, self.message, self.name
        subject = f"{request.recipient}:{request.type}"
        answer = await waits.wait(
            branch,
            Entry(name or "", "ask", subject, ask_digest(request.key, message), _site_of(site, branch)),
            old_stem=(lambda: f"ask:{subject}:{old_digest([request.key, request.payload])}") if name is None else None,
            refusal=refusal,
            awaits=request.message_id,
            timeout=self.timeout,
            request=request,
            is_old_request=partial(is_same_request, request, message),
        )
        if answer.status == "timed_out":
            raise WaitTimedOut(f"{request.recipient} did not answer {request.type} in time.")
        if answer.result is None:
            raise AskFailed(answer.error)
        expected = expected_reply(request, message, self.to, agents)
        return decode_reply(answer.result, answer.result_type, self.returns, expected)


def _site_of(site: str, branch: Branch) -> str:
    site = sites.detailed(site, branch)
    return sites.in_a_block(site) if is_in_a_block(branch) else site
