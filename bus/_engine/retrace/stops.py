"""What a stopped run's dead letter says: the stored entry, what came in its place, and the remedy."""

from postbus._engine.retrace.entries import REPAIRED, Entry
from postbus._engine.retrace.requests import has_same_key
from postbus._model.errors import Diverged

STORED_ERROR = "That error is stored with step"  # _sql/recovery.sql looks for these words
_GO_ON = "To go on with the stored steps all the same, replay with --keep-steps."
ASKED_A_PERSON = "asked a person"  # a replay and the dashboard look for these words
STARTED_A_CHILD = "The last run started a task"  # explain looks for these words
_VARIES = "Whatever varies between runs belongs in a step, or comes from ctx.now(), ctx.uuid() or ctx.random."


def other_kind(stored: Entry, new: Entry) -> Diverged:
    return Diverged(
        f"{stored.name!r} was stored as a {stored.kind} and is now a {new.kind}. Give the new one another name and "
        f"replay with --keep-steps. Or, to run it afresh, replay with --from-step {stored.name!r}."
    )


def other_arguments(stored: Entry) -> Diverged:
    return Diverged(
        f"The last run stored {stored}, and this run came to it with other arguments. {_VARIES} No change to the code "
        f"brings back the arguments that it ran with. {_GO_ON} To run it afresh, replay with --from-step "
        f"{stored.name!r}."
    )


def shifted(stored: Entry, new: Entry) -> Diverged:
    return Diverged(
        f"Earlier code stored {stored}, and this code passes its arguments to {new}, as when a list has shifted. "
        f"Restore the order until such jobs have ended, and replay. {_GO_ON}"
    )


def renamed_agent(stored: Entry, new: Entry) -> Diverged:
    return Diverged(
        f"Earlier code stored a run of {stored.subject!r}, and this code runs {new.subject!r} in its place. If that "
        "is the same agent, keep its old name until such jobs have ended, and replay. If it is another, replay with "
        "--keep-steps."
    )


def other_prompt(stored: Entry) -> Diverged:
    return Diverged(
        f"The last run stored {stored}, and this run has one in its place whose prompt or deps differ in more than "
        f"ids and times. {_VARIES} {_GO_ON} To run it afresh, replay with --from-step {stored.name!r}."
    )


def unsure(stored: Entry) -> Diverged:
    return Diverged(
        f"Earlier code stored {stored}. This code has a call with other content in its place, and has also added or "
        f"removed such calls, so it may be another. If it is the same, replay with --keep-steps. To make it and what "
        f"follows afresh, replay with --from-step {stored.name!r}."
    )


def other_path(stored: Entry, new: Entry) -> Diverged:
    if stored.kind == new.kind == "ask" and stored.subject == new.subject and has_same_key(stored, new):
        return other_request(stored)
    return Diverged(f"The last run went on to {stored}, and this run came to {new} in its place. {_VARIES} {_GO_ON}")


def not_cancelled(stored: Entry, after: Entry) -> Diverged:
    return Diverged(
        f"The last run cancelled {stored} and went on to {after}, but nothing cancels it in this run. If an error "
        "outside any step did, move that work into a step. To begin again, replay from the first step that is to run "
        "afresh."
    )


def past_deadline(stored: Entry) -> Diverged:
    return Diverged(
        f"The last run got the outcome of {stored} in time. This run set a timer around it whose deadline had already "
        "passed, so the timer could not wait for its turn. Give it a fixed duration, or race ctx.sleep, and replay."
    )


def other_request(stored: Entry) -> Diverged:
    return Diverged(
        f"The last run sent {stored}, and this run has a request with other fields in its place. {_VARIES} "
        f"To go on with the stored request, replay with --keep-steps. To send the new one, replay with "
        f"--from-step {stored.name!r}."
    )


def other_question(stored: Entry, new: Entry) -> Diverged:
    """The questions come after the part of an error that is logged."""
    before, now = (repr(text[:600]) + "..." * (len(text) > 600) for text in (stored.shown or "", new.shown or ""))
    return Diverged(
        f'The last run {ASKED_A_PERSON} in "{stored.name}", and this run has another question in its place. An answer '
        f"counts only for what was shown. {_VARIES} If it holds for the new question too, replay with "
        f"--error {ASKED_A_PERSON!r} --keep-steps.\nShown: {before}\nNow:   {now}\n"
        f"To ask again, replay with --from-step {stored.name!r}."
    )


def other_messages(stored: Entry, type_name: str, version: str) -> Diverged:
    cause = _VARIES if stored.version == version else "If it is a new message, pass name= to its flush, and replay."
    return Diverged(
        f"The last run sent a {type_name} in {stored}, and this run has a {type_name} with other fields in its place. "
        f"{cause} To count it as sent, replay with --keep-steps. To send it, replay with --from-step {stored.name!r}."
    )


def other_start(stored: Entry, type_name: str, version: str) -> Diverged:
    """No replay sends it, as the task's id is taken."""
    cause = f"{_VARIES} " if stored.version == version else ""
    return Diverged(
        f"{STARTED_A_CHILD} with a {type_name} in {stored}, and this run gives it a {type_name} with other fields. "
        f"{cause}To keep that task as it was started, replay with --keep-steps. To start it anew, use `postbus fork`."
    )


def taken_by_another(stored: Entry, since: Entry | None) -> Diverged:
    text = (
        f"New code came to the place of {stored} with other content, and was given its outcome. Now its own content "
        f"has come too. Pass name= to the call that is new, and replay with --keep-steps."
    )
    if since:
        text += (
            f" Since then, {since} may have acted on the wrong outcome: also replay with --from-step {since.name!r}."
        )
    return Diverged(text)


def renamed(stored: Entry, new: Entry) -> Diverged:
    if stored.version == REPAIRED:
        return Diverged(
            f"A repair kept {stored}, which is unsafe to repeat, and this run has {new} in its place. If both are to "
            "take effect, replay with --keep-steps."
        )
    hint = f"If so, add was={stored.name!r} to the new step, and replay. " if stored.kind == new.kind == "step" else ""
    return Diverged(
        f"Earlier code stored {stored}, and this code has {new} in its place, which may be the same under a new name. "
        f"{hint}If it is new, replay with --keep-steps."
    )


def unknown_key(new: Entry, former_names: list[str]) -> Diverged:
    return Diverged(
        f"Earlier code may have been interrupted in {new}, which has had the names "
        f"{', '.join(map(repr, former_names))}, so its idempotency key is not known. Give was= only the name that the "
        "step had when this job last ran, and replay."
    )


def left_out(stored: Entry, ending: str) -> Diverged:
    return Diverged(f"The last run stored {stored}, and this run left it out and {ending}. {_VARIES} {_GO_ON}")


def cleaned_up(stored: Entry, first: Entry, instead: str) -> Diverged:
    renaming = f" If it was renamed, add was={stored.name!r} to the new step." * (stored.kind == "step")
    return Diverged(
        f"An earlier run cleaned up with {stored}, and this run left that out and {instead}. It cannot go on as if "
        f"that had not happened.{renaming} Otherwise begin from the first step that the clean-up took back. If that "
        f"is {first.name!r}, replay or fork with --from-step {first.name!r}. Only if it took none back, and may run "
        f"again, replay with --repeat {stored.name!r}."
    )


def stored_error(step: Entry) -> str:
    """Follows the text of a step's error that no further attempt could avoid."""
    text = f"{STORED_ERROR} {step.name!r}, as the handler went on after it, so another attempt would meet it again."
    if step.once:
        return f"{text} The step is unsafe to repeat: record what became of it with `postbus settle`."
    return f"{text} Give the step retry=Retry(...). To run it afresh, replay with --from-step {step.name!r}."
