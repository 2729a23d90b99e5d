"""What an agent run is called. Its steps' names begin with that:

writer/1/model               the handler's first run of that agent, its first round, the model request
writer#2/1/search:call_7     a tool call of its second run
writer/1/search:call_7/...   an agent run inside a tool
"""

import hashlib
import re
from collections import Counter

from pydantic_ai import ToolCallPart
from pydantic_core import to_json

from postbus import Context, Reject
from postbus._engine import hosting


class Numbered:
    """Tells equal names apart by their order."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __call__(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"


class RunNames:
    """For one run of a handler. Revision 0002 named an agent run by a digest of its prompt, and then by order."""

    def __init__(self, old_steps: list[str]) -> None:
        self._old_steps = old_steps
        rounds = (step[: round.start()] for step in old_steps for round in re.finditer(r"/\d+(?=/)", step))
        memories = (step for step in old_steps if re.search(r"/memory(#\d+)?$", step))
        self._old = dict.fromkeys((*rounds, *memories), False)  # and whether this run has come to each
        self._lent: set[str] = set()
        self._numbered = Numbered()

    async def find(
        self, ctx: Context, label: str, content: object, old_stem: str, *, may_borrow: bool, wording: str = ""
    ) -> str:
        """With `may_borrow` it is the next old run of that label, if none has its old name."""
        if old := self._old and self._old_name(ctx, label, self._numbered(old_stem), may_borrow):
            return old
        name = (await hosting.run_name(ctx, label, content, wording)).removesuffix("#1")
        return f"{name}+" if name in self._old else name

    def check_once(self, ctx: Context, label: str, run: str, tool: str) -> None:
        """An old run that no prompt matches any more may be the one that this run makes again."""
        for old in () if run in self._old else self._unclaimed(label):
            if any(re.match(rf"{re.escape(old)}/\d+/{re.escape(tool)}@", step) for step in self._old_steps):
                hosting.stop(ctx, _changed_prompt(old, f"this code would call its tool {tool} again"))

    def _old_name(self, ctx: Context, label: str, name: str, may_borrow: bool) -> str | None:
        if name in self._lent:
            hosting.stop(ctx, _changed_prompt(name, "a run with another prompt came first, and was given its steps"))
        if name not in self._old:
            if not (may_borrow and (unclaimed := self._unclaimed(label))):
                return None
            self._lent.add(name := unclaimed[0])
        self._old[name] = True
        return name

    def _unclaimed(self, label: str) -> list[str]:
        pattern = rf"{re.escape(label)}@[0-9a-f]{{8}}(#\d+)?"
        return [name for name, is_claimed in self._old.items() if not is_claimed and re.fullmatch(pattern, name)]


def _changed_prompt(run: str, finding: str) -> Reject:
    return Reject(
        f"Postbus 0.1.0 stored the agent run {run!r}, which is known by its prompt, and {finding}. "
        "Replay the job on code with the earlier prompts."
    )


def call_names(round: str, call: ToolCallPart) -> tuple[str, str]:
    """The two names that a tool call's step may have: by its id, and by its arguments."""
    stem = f"{round}/{name_part(call.tool_name)}"
    return f"{stem}:{name_part(call.tool_call_id)}", f"{stem}@{digest(sorted(call.args_as_dict().items()))}"


def digest(content: object) -> str:
    data = to_json(content, bytes_mode="base64", fallback=lambda value: type(value).__name__)
    return hashlib.sha256(data).hexdigest()[:8]


def name_part(text: str) -> str:
    """A model may send anything as an id, and a step's name must be short and storable."""
    return text if re.fullmatch(r"[\w.-]{1,64}", text, re.ASCII) else digest(ascii(text))
