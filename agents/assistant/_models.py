"""Models by name. Each keeps its client, and so its connections, for as long as the event loop runs."""

import asyncio

from pydantic_ai import UserError
from pydantic_ai.models import Model, infer_model

from postbus import Reject

_models: dict[asyncio.AbstractEventLoop, dict[str, Model]] = {}


def resolved(model: Model | str) -> Model:
    if isinstance(model, Model):
        return model
    loop = asyncio.get_running_loop()
    if loop not in _models:
        for closed in [other for other in list(_models) if other.is_closed()]:
            _models.pop(closed, None)
    known = _models.setdefault(loop, {})
    if model not in known:
        try:
            known[model] = infer_model(model)
        except (UserError, ImportError, ValueError) as error:
            raise Reject(f"The model {model!r} cannot be used: {' '.join(str(error).split())}") from None
    return known[model]
