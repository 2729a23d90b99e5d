"""For an agent whose task goes on in later messages."""

from postbus._engine.context import Context
from postbus._model import outcomes


def keep_task_open(ctx: Context) -> bool:
    """Returns whether the message began its task. If it came by `start(to=)`, the handler's return does not end that."""
    ctx._effects.keeps_task_open = True
    return outcomes.began_its_task(ctx._claim)
