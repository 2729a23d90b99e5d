"""For an agent whose task goes on in later messages."""

from postbus._engine.context import Context
from postbus._model import outcomes


def keep_task_open(ctx: Context) -> bool:
    """Returns whether the message began its task. Under `start(to=)`, the handler's return then does not end it."""
    ctx._effects.keeps_task_open = True
    return outcomes.began_its_task(ctx._claim)
