"""What a handler reports that it has spent."""

import json
from collections.abc import Sequence
from decimal import Decimal

from postbus._model import checks
from postbus._model.errors import InvalidInput
from postbus._model.policies import money
from postbus._model.rows import Charge


def checked(
    tokens: int,
    cost: Decimal | float | None,
    model: str | None,
    input_tokens: int,
    output_tokens: int,
    answered_as: str | None = None,
) -> Charge | None:
    """None if that is nothing."""
    counts = {"tokens": tokens, "input_tokens": input_tokens, "output_tokens": output_tokens}
    total = sum(checks.whole(name, count, 0, 2**40) for name, count in counts.items())
    amount = None if cost is None else money("cost", cost)
    if model is not None and tokens:
        raise InvalidInput("A model's price needs input_tokens and output_tokens; pass those in place of tokens.")
    if not (total or amount):
        return None
    # With no counts, a stated price does not apply, and so cannot replace the cost with 0.
    sides = (input_tokens, output_tokens) if input_tokens or output_tokens else (None, None)
    if model is None:
        return Charge(total, amount or Decimal(), None, None, *sides)
    other = checks.text("answered_as", answered_as) if answered_as else None
    return Charge(total, amount, checks.text("model", model), other, *sides)


def encoded(charges: Sequence[Charge]) -> str | None:
    return json.dumps([charge._asdict() for charge in charges], default=str) if charges else None
