"""The exceptions that Postbus raises, and the one that handlers raise."""


class PostbusError(Exception):
    """Base of every error that Postbus raises. The text names the cause and the remedy."""


class DeclarationError(PostbusError, TypeError):
    """An agent, handler or message class is declared in a way that cannot work."""


class InvalidInput(PostbusError, ValueError):
    """A value was refused before anything was stored."""


class Conflict(InvalidInput):
    """An id, task id or idempotency key was used before, for other content. Nothing was stored."""


class DatabaseUnavailable(PostbusError, ConnectionError):
    """The database cannot be reached, or refuses the connection."""


class SchemaError(PostbusError):
    """The database has no Postbus schema, or one too old for this version."""


class NotFound(PostbusError, LookupError):
    """No task or message has that id."""


class TooLate(PostbusError):
    """An answer or a signal was not sent, as its wait has an answer or has ended, or its task has ended."""


class TaskFailed(PostbusError):
    """The task failed, was cancelled or timed out."""

    def __init__(self, task_id: str, status: str, error: str | None) -> None:
        super().__init__(task_id, status, error)
        self.task_id = task_id
        self.status = status
        self.error = error

    def __str__(self) -> str:
        ending = {"cancelled": "was cancelled", "timed_out": "timed out"}.get(self.status, "failed")
        return f"Task {self.task_id!r} {ending}" + (f": {self.error}" if self.error else "")


class AwaitedTaskFailed(TaskFailed):
    """From ctx.result or ctx.join. It is stored, so another attempt would meet it again."""


class Reject(Exception):
    """Raise it in a handler to make the delivery a dead letter at once, with no retry."""


class Diverged(Reject):
    """A handler that ran again did not retrace its last run. It is never raised in the handler, but by a hub."""


class Drop(Exception):
    """Raise it in an intervention, with the reason, to have the message recorded but not delivered."""


class AskFailed(PostbusError):
    """The request became a dead letter, was withdrawn or dropped, or had no such agent; or its reply was dropped."""


def no_such_message(message_id: str) -> NotFound:
    return NotFound(f"There is no message {message_id!r}.")


def no_such_task(task_id: str) -> NotFound:
    return NotFound(f"There is no task {task_id!r}. `postbus tasks` lists them.")
