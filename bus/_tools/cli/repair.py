"""`postbus replay`, `discard` and `settle`."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from postbus._tools.cli.options import DsnOption, JsonOption, TenantOption, moment, with_database
from postbus._tools.cli.output import one_line, print_json, say
from postbus.recovery._wording import counted

if TYPE_CHECKING:
    from postbus.recovery._results import Replay, Selected
    from postbus.recovery.replay.discard import Discarded

T = TypeVar("T", "Replay", "Discarded")

_LISTED = 50

Tasks = Annotated[
    list[str] | None, typer.Argument(metavar="TASK", help="The dead letters of these tasks and their descendants.")
]
Failed = Annotated[bool, typer.Option("--failed", help="Every dead letter that needs no timed-out task reopened.")]
MessageId = Annotated[str | None, typer.Option("--message", metavar="ID", help="The dead letters of one message.")]
AgentName = Annotated[str | None, typer.Option("--agent", metavar="NAME", help="Only those of this agent.")]
Error = Annotated[str | None, typer.Option("--error", metavar="TEXT", help="Only those whose error holds this text.")]
Since = Annotated[str | None, typer.Option(metavar="WHEN", help="Only those that failed since: 2h, or an ISO time.")]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Only those that failed by then.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")]
Only = Annotated[str | None, typer.Option(metavar="REFS", help="Only what a dry run listed, as it printed them.")]
Yes = Annotated[bool, typer.Option("--yes", help="At a terminal, do not ask first.")]


def replay(
    context: typer.Context,
    tasks: Tasks = None,
    failed: Failed = False,
    message: MessageId = None,
    agent: AgentName = None,
    error: Error = None,
    since: Since = None,
    until: Until = None,
    from_step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Drop this stored step and the later ones.")
    ] = None,
    keep_steps: Annotated[
        bool, typer.Option("--keep-steps", help="Go on with the stored steps although the run or the payload differs.")
    ] = False,
    repeat: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Let this finished once=True or clean-up step run again.")
    ] = None,
    payload: Annotated[
        str | None, typer.Option(metavar="JSON", help="Correct the payload of the --message. Its steps run again.")
    ] = None,
    out_of_order: Annotated[
        bool, typer.Option("--out-of-order", help="Even if newer messages or an import have changed their state.")
    ] = False,
    deadline: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A new deadline, which reopens a timed-out task: 2h, or a time.")
    ] = None,
    dry_run: DryRun = False,
    only: Only = None,
    yes: Yes = False,
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run dead letters again, reusing their stored steps."""
    if [bool(tasks), failed, message is not None].count(True) != 1:
        context.fail("Give one of: TASK..., --failed or --message ID.")
    if payload is not None and message is None:
        context.fail("--payload corrects one message: name it with --message ID.")

    from postbus.recovery.replay.deliveries import replay

    options = _selectors(
        tasks, since, until, failed=failed, message_id=message, agent=agent, error=error, tenant=tenant
    )
    options |= {"from_step": from_step, "keep_steps": keep_steps, "repeat": repeat or (), "out_of_order": out_of_order}
    options |= {"payload": payload, "deadline": moment("--deadline", deadline)}

    def run(dry_run: bool, only: list[str] | None) -> "Replay":
        result = with_database(dsn, lambda db: replay(db, dry_run=dry_run, only=only, **options))
        if out_of_order:  # a yes to a preview covers only those that it showed as out of order
            options["out_of_order"] = result.overtaken
        return result

    def show(result: "Replay") -> None:
        if not result.deliveries:
            say("Nothing to replay.")
        _print_replay(result)

    drops_steps = from_step is not None or payload is not None or bool(repeat)
    _repair(run, show, only, dry_run=dry_run, asks=drops_steps and not yes, as_json=as_json)


def discard(
    context: typer.Context,
    tasks: Tasks = None,
    failed: Failed = False,
    message: MessageId = None,
    agent: AgentName = None,
    error: Error = None,
    since: Since = None,
    until: Until = None,
    pending: Annotated[
        bool, typer.Option("--pending", help="Discard pending deliveries instead, except running ones.")
    ] = False,
    dry_run: DryRun = False,
    only: Only = None,
    yes: Yes = False,
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give up on dead letters, for good.

    They move to the view postbus.withdrawn, and their mailboxes go on.
    """
    named = [bool(tasks), failed, message is not None].count(True)
    if pending and (failed or named > 1 or not (named or agent)):
        context.fail("With --pending, give one of: TASK..., --message ID or --agent NAME.")
    if not pending and named != 1:
        context.fail("Give one of: TASK..., --failed or --message ID.")
    selectors = _selectors(
        tasks, since, until, failed=failed, message_id=message, agent=agent, error=error, tenant=tenant
    )

    from postbus.recovery.replay.discard import discard

    noun = "pending delivery" if pending else "dead letter"

    def run(dry_run: bool, only: list[str] | None) -> "Discarded":
        return with_database(dsn, lambda db: discard(db, pending=pending, dry_run=dry_run, only=only, **selectors))

    def show(gone: "Discarded") -> None:
        if gone.deliveries:
            say(f"{'Would discard' if gone.dry_run else 'Discarded'} {counted(len(gone.deliveries), noun)}:")
        else:
            say(f"Nothing to discard: no {noun} matches.")
        _print_some([_line(row, gone.dry_run) for row in gone.deliveries])
        _print_some(gone.notes)

    _repair(run, show, only, dry_run=dry_run, asks=not yes, as_json=as_json)


def settle(
    context: typer.Context,
    message: Annotated[str, typer.Argument(metavar="MESSAGE", help="The message's id.")],
    step: Annotated[str, typer.Argument(metavar="STEP", help="The step's name.")],
    result: Annotated[str | None, typer.Option(metavar="JSON", help="It took effect, and returned this.")] = None,
    not_done: Annotated[bool, typer.Option("--not-done", help="It took no effect, so run it again.")] = False,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="If several agents have that step.")] = None,
    key: Annotated[str | None, typer.Option("--key", metavar="KEY", help="If several instances have it.")] = None,
    ref: Annotated[
        str | None, typer.Option("--ref", metavar="REF", help="Only the attempt or result that explain showed.")
    ] = None,
    unchecked: Annotated[
        bool, typer.Option("--unchecked", help="Skip the check of the result, as its type has changed since.")
    ] = False,
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what became of a step whose outcome is unknown, or correct what was said.

    Its delivery is then replayed.
    """
    if not_done == (result is not None):
        context.fail("Give one of: --result JSON or --not-done.")

    from postbus.recovery.replay.settle import settle

    replayed = with_database(
        dsn,
        lambda db: settle(
            db, message, step, result=result, agent=agent, key=key, ref=ref, unchecked=unchecked, tenant=tenant
        ),
    )
    if as_json:
        print_json(replayed)
    else:
        say(f"Settled step {step!r} as {'not done' if not_done else 'done'}.")
        _print_replay(replayed)


def _repair(
    run: Callable[[bool, list[str] | None], T],
    show: Callable[[T], None],
    only: str | None,
    *,
    dry_run: bool,
    asks: bool,
    as_json: bool,
) -> None:
    """If it `asks` and a person is there, they see a preview first, and their yes covers only what that listed."""
    refs = None if only is None else only.split(",")
    if asks and not (dry_run or as_json) and os.isatty(0) and sys.stdout.isatty():
        preview = run(True, refs)
        show(preview)
        if not (refs := [row.ref for row in preview.deliveries]):
            sys.exit(1 if getattr(preview, "needs", ()) else 0)
        _print_errors(preview.deliveries[_LISTED:])
        typer.confirm("Go ahead?", abort=True)
    result = run(dry_run, refs)
    if as_json:
        return print_json(result)
    show(result)
    if dry_run and 0 < len(result.deliveries) <= _LISTED:
        say(f"To act on these and no others, add: --only {','.join(row.ref for row in result.deliveries)}")
    return None


def _print_errors(unlisted: Sequence["Selected"]) -> None:
    for (agent, error), count in Counter((row.agent, row.error) for row in unlisted).items():
        say(one_line(f"  Of those, {count:,} of {agent}{f': {error}' if error else ''}"))


def _selectors(tasks: list[str] | None, since: str | None, until: str | None, **others: object) -> dict[str, Any]:
    return {"task_ids": tasks or (), "since": moment("--since", since), "until": moment("--until", until), **others}


def _print_replay(result: "Replay") -> None:
    if result.deliveries:
        say(f"{'Would replay' if result.dry_run else 'Replayed'} {counted(len(result.deliveries), 'delivery')}:")
    _print_some(
        [
            _line(rerun, result.dry_run) + _steps("reuses", rerun.reused_steps) + _steps("drops", rerun.dropped_steps)
            for rerun in result.deliveries
        ]
    )
    _print_some([f"{'Would reopen' if result.dry_run else 'Reopened'} task {task!r}." for task in result.reopened])
    _print_some(result.notes)


def _line(delivery: "Selected", is_preview: bool) -> str:
    task = f"  task {delivery.task_id}" if delivery.task_id else ""
    task += f"  tenant {delivery.tenant}" if delivery.tenant else ""
    line = one_line(f"  {delivery.type} to {delivery.agent}/{delivery.key}  message {delivery.message_id}{task}")
    return f"{line}\n    | {one_line(delivery.error)}" if delivery.error and is_preview else line


def _steps(verb: str, names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return f"\n    {verb} {one_line(', '.join(names[:_LISTED]))}{more}" if names else ""


def _print_some(lines: Sequence[str]) -> None:
    for line in lines[:_LISTED]:
        say(line)
    if len(lines) > _LISTED:
        say(f"... and {len(lines) - _LISTED:,} more, which --json lists.")
