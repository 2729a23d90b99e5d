"""What a run's result comes to: a commit, another attempt, a dead letter or a stop."""

import logging
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, TypeAlias

from postbus._db.database import is_outage, sqlstate
from postbus._db.statements import Statements
from postbus._engine import logs
from postbus._engine.forked import with_failed_step
from postbus._engine.journal import Journal
from postbus._engine.resources import Resources
from postbus._engine.retrace import stops
from postbus._engine.steps import FINAL, summary
from postbus._model import outcomes
from postbus._model.error_logs import payloads, without_text
from postbus._model.errors import Conflict, DatabaseUnavailable, PostbusError
from postbus._model.outcomes import Effects
from postbus._model.retry_after import asked_wait
from postbus._model.routing import Handler
from postbus._model.rows import Claimed, Finished, Setback, Unfinished

if TYPE_CHECKING:
    from postbus._engine.session import Session

log = logging.getLogger("postbus")
sql = Statements(__file__)

_IN_CLEAN_UP = "This was in the handler's clean-up, after its task was stopped."

Result: TypeAlias = Finished | Unfinished | BaseException | None


class EndingRun(Protocol):
    """What an ending needs of its run."""

    resources: Resources
    claim: Claimed
    effects: Effects
    handler: Handler
    interrupted: Setback | None
    cause: BaseException | None
    is_halted: bool
    cleans_up: bool

    @property
    def journal(self) -> Journal: ...

    @property
    def has_journal(self) -> bool: ...

    def may_clean_up(self) -> bool: ...

    def ending(self, result: Result) -> Finished | Unfinished: ...


def failure(run: EndingRun, error: BaseException) -> Unfinished:
    """Counts the error against the delivery's attempts."""
    cause, trace = _root_cause(error), "".join(traceback.format_exception(error))
    retry, text = None if isinstance(cause, FINAL) else run.handler.options.retry, summary(cause)
    if run.has_journal and (step := run.journal.step_that_stored(cause, run.journal.root)):
        retry, text = None, f"{text[:6000]}\n{stops.stored_error(step)}"
    trace = with_failed_step(trace, cause, run.journal.root if run.has_journal else None)
    ending = outcomes.failed(run.claim, retry, run.effects.spending(), text, trace, asked=asked_wait(error))
    if ending.kind == "dead" and run.claim.task_id and (run.has_journal or run.claim.runs > 1):
        ending = ending._replace(has_clean_up=run.may_clean_up())
    with logs.about(run.claim):
        log.log(
            logging.ERROR if ending.delay is None else logging.WARNING,
            "%s failed on message %r, attempt %d, %s: %s. The error's text is in %s.",
            *(run.handler.name, run.claim.message_id, run.claim.attempts + 1),
            "and it is now a dead letter" if ending.delay is None else f"and runs again in {ending.delay:.1f} s",
            without_text(cause),
            "`postbus explain`" if run.claim.task_id else "the view postbus.failures",
        )
        payloads.info("%s raised %r", run.handler.name, text)
    return ending


def ending_of(run: EndingRun, result: Result) -> Finished | Unfinished:
    if run.cause and isinstance(result, BaseException):  # shows where the handler was
        run.cause.__traceback__ = result.__traceback__
    if run.is_halted:
        return _halted_ending(run, result)
    if run.cause:
        return failure(run, run.cause)
    if run.interrupted or result is None:
        return unfinished(run, run.interrupted or "release")
    if isinstance(result, (Finished, Unfinished)):
        return result
    if isinstance(result, DatabaseUnavailable):
        return _lost(run, result)
    return failure(run, result)


def _halted_ending(run: EndingRun, result: Result) -> Unfinished:
    """A failure is one only if a clean-up has failed, or may have been left out."""
    halt = run.journal.halt if run.has_journal else None
    if isinstance(result, DatabaseUnavailable) and not run.interrupted:
        return _lost(run, result)._replace(in_clean_up=True)
    if run.interrupted and not run.cause:
        return unfinished(run, run.interrupted)._replace(in_clean_up=True)
    left = run.cause or (result if isinstance(result, Exception) else None)
    # With no halt the handler was not called, as when its payload is unreadable, or was interrupted first.
    is_left_out = not halt and left and (run.cleans_up or run.cause) and run.may_clean_up()
    if error := left if is_left_out else halt and halt.failure(result, run.cause):
        ending = failure(run, error)
        return ending._replace(error=f"{ending.error}\n{_IN_CLEAN_UP}", in_clean_up=True)
    if left:
        log.warning("%s raised %s as its task was stopped.", run.handler.name, without_text(left))
    return unfinished(run, "stop")


async def end_session(run: EndingRun, session: "Session", result: Result) -> Finished | Unfinished | None:
    """Returns None once the delivery is committed."""
    committed = False
    if isinstance(result, Finished) and not run.interrupted:
        try:
            committed, result = await session.commit(result), None
        except Exception as error:
            result = None if sqlstate(error) in ("40P01", "55P03") else error
            if sqlstate(error) == "PB422":
                result = Conflict(str(error))
    is_lost = isinstance(result, BaseException) and (session.is_lost or is_outage(result))
    if not await session.close(reuse=not (run.interrupted or is_lost)):
        with suppress(PostbusError):
            await run.resources.connections.db.fetch(sql.end_sessions, [run.claim.token])
    if committed:
        return None
    if is_lost and isinstance(result, BaseException) and not run.interrupted:
        # The session may have committed all the same. Then the token is gone, and this ending does nothing.
        return _lost(run, result)
    return run.ending(result)


def _lost(run: EndingRun, error: BaseException) -> Unfinished:
    """An outage costs a delivery nothing. But one that keeps losing connections while the worker
    loses none is at fault itself, so that counts as a crash: see `met_outage`."""
    log.warning(
        "%s lost the database on message %r, and will run again.",
        run.handler.name,
        run.claim.message_id,
    )
    return unfinished(run, "crash", 0.2, f"Lost its connection: {summary(error)}")


def unfinished(run: EndingRun, kind: Setback, delay: float | None = None, error: str | None = None) -> Unfinished:
    return outcomes.unfinished(run.claim, kind, run.effects.spending(), delay, error)


def _root_cause(error: BaseException) -> BaseException:
    """A TaskGroup wraps what its tasks raise."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(FINAL) or error).exceptions[0]
    return error
