"""All that a pattern or a framework adapter may use of the engine, beyond the public API.

A `Host` is a worker whose agents come and go. It gives each delivery to the adapter as a `HostedRun`. Payloads, states,
results and signals pass as JSON whose form is the adapter's own.
"""

from postbus._db.statements import Statements
from postbus._engine.hosting.host import Handled, Host, opening_message
from postbus._engine.hosting.journal import (
    deferring_errors,
    has_run_before,
    is_stored,
    lent_state,
    old_step_names,
    passed_over,
    place_in_handler,
    run_id,
    run_name,
    set_state,
    sheltering_errors,
    state_of,
    stop,
    task_depth,
    unbind,
)
from postbus._engine.hosting.kept import kept_by_worker
from postbus._engine.hosting.people import approval, turn
from postbus._engine.hosting.run import HostedRun, RecordedHandling, RecordedMessage
from postbus._engine.hosting.sections import Call
from postbus._engine.hosting.stopped import StoppedStep, stopped_message, stopped_steps
from postbus._engine.hosting.tasks import keep_task_open
from postbus._engine.hosting.versions import version_of, version_with
from postbus._engine.retrace.sites import are_apart, call_site, closest
from postbus._engine.tenants import acting_tenant, refuse_erased_handler
from postbus._engine.unknown_agents import require_declared
from postbus._model import checks
from postbus._model.addressing import new_id
from postbus._model.classes import class_named, descendants
from postbus._model.codec import Undecodable, codec_for
from postbus._model.error_logs import payloads, without_text
from postbus._model.errors import Diverged
from postbus._model.libraries import is_a_library
from postbus._model.likeness import has_zone_rules
from postbus._model.origins import TrustedId
from postbus._model.plain_data import fingerprint
from postbus._model.questions import NO_ANSWER
from postbus._model.retry_after import asked_wait
from postbus._model.rows import MessageRow
from postbus._model.stored_errors import Remains

__all__ = [
    "NO_ANSWER",
    "Call",
    "Diverged",
    "Handled",
    "Host",
    "HostedRun",
    "MessageRow",
    "RecordedHandling",
    "RecordedMessage",
    "Remains",
    "Statements",
    "StoppedStep",
    "TrustedId",
    "Undecodable",
    "acting_tenant",
    "approval",
    "are_apart",
    "asked_wait",
    "call_site",
    "checks",
    "class_named",
    "closest",
    "codec_for",
    "deferring_errors",
    "descendants",
    "fingerprint",
    "has_run_before",
    "has_zone_rules",
    "is_a_library",
    "is_stored",
    "keep_task_open",
    "kept_by_worker",
    "lent_state",
    "new_id",
    "old_step_names",
    "opening_message",
    "passed_over",
    "payloads",
    "place_in_handler",
    "refuse_erased_handler",
    "require_declared",
    "run_id",
    "run_name",
    "set_state",
    "sheltering_errors",
    "state_of",
    "stop",
    "stopped_message",
    "stopped_steps",
    "task_depth",
    "turn",
    "unbind",
    "version_of",
    "version_with",
    "without_text",
]
