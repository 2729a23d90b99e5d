"""Tells the errors that another attempt may get past from those that it would only meet again."""

from pydantic_ai import (
    FallbackExceptionGroup,
    ModelAPIError,
    ModelAuthenticationError,
    ModelContextWindowExceededError,
    ModelHTTPError,
    ModelNotFoundError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
    UnexpectedModelBehavior,
)
from pydantic_ai.durable_exec import is_non_retryable

from postbus import Reject

_TRANSIENT_STATUSES = (408, 409, 425, 429)
_REMEDIES = (
    (ModelAuthenticationError, "Give the workers a valid API key, then replay."),
    (ModelQuotaExceededError, "Raise the provider's quota, then replay."),
    (ModelNotFoundError, "Check the model's name and the provider's URL, then replay."),
    (ModelContextWindowExceededError, "Send less, as with an Assistant's history_tokens, then replay."),
    (UnexpectedModelBehavior, "The model's answers are stored: to ask again, replay with --from-step."),
)


def is_final(error: BaseException) -> bool:
    if isinstance(error, FallbackExceptionGroup):
        return all(map(is_final, error.exceptions))
    if isinstance(error, ModelRequestRejectedError | ModelQuotaExceededError):
        return True
    if isinstance(error, ModelHTTPError):
        return 400 <= error.status_code < 500 and error.status_code not in _TRANSIENT_STATUSES
    # pydantic-ai counts an empty or garbled response as final. The response was not stored, so asking again may help.
    return not isinstance(error, ModelAPIError) and is_non_retryable(error)


def rejection(error: BaseException) -> Reject:
    causes = error.exceptions if isinstance(error, FallbackExceptionGroup) else [error]
    text = "; ".join(f"{type(cause).__name__}: {' '.join(str(cause).split())[:2000]}" for cause in causes)
    remedy = next((remedy for kind, remedy in _REMEDIES if isinstance(causes[0], kind)), None)
    return Reject(f"{text.rstrip('.')}. {remedy}" if remedy else text)
