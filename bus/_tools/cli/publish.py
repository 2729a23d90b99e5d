"""`postbus publish`."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from postbus._model.errors import InvalidInput
from postbus._tools.cli.options import DsnOption, JsonOption, NewTenantOption, moment, with_database
from postbus._tools.cli.output import note, one_line, print_json, say
from postbus.recovery._wording import counted

if TYPE_CHECKING:
    from rich.progress import Progress

    from postbus._db.database import Database
    from postbus._model.rows import MessageRow
    from postbus._operations.publishing import Draft
    from postbus.recovery.explain.unrouted import Unrouted


def publish(
    context: typer.Context,
    type_name: Annotated[str | None, typer.Argument(metavar="TYPE", help="The message's wire name.")] = None,
    payload: Annotated[str | None, typer.Argument(metavar="JSON", help="Its fields, as a JSON object.")] = None,
    file: Annotated[
        str | None, typer.Option("--file", metavar="F.jsonl", help="One message a line, or - for standard input.")
    ] = None,
    topic: Annotated[str | None, typer.Option("--topic", metavar="TOPIC", help="By default the type.")] = None,
    to: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Send it to this agent alone. Its reply completes a new task.")
    ] = None,
    key: Annotated[str | None, typer.Option("--key", metavar="KEY", help="Picks the agent's instance.")] = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The same id twice is one message.")] = None,
    task: Annotated[str | None, typer.Option("--task", metavar="TASK", help="The task that it belongs to.")] = None,
    start: Annotated[bool, typer.Option("--start", help="Start a task with it, and print the task's id.")] = False,
    deadline: Annotated[str | None, typer.Option(metavar="WHEN", help="For --start: 2h, or an ISO time.")] = None,
    tenant: NewTenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Publish a message or a file of them, or start a task.

    A file is published whole or not at all. Each line is an object with type and payload, and optionally
    topic, key, id, task_id and tenant. If TYPE is given, each line is a bare payload.
    """
    if (payload is None) == (file is None):
        context.fail("Give one of: TYPE JSON, or --file F.jsonl.")
    if id is not None and (start or file is not None):
        context.fail("--id names one message. A file has ids on its lines, and --start takes --task.")
    if start and file is not None and task is not None:
        context.fail("With --start each line is a task of its own, so put task_id on the lines instead of --task.")
    if deadline is not None and not start:
        context.fail("--deadline is for a new task: add --start.")

    from rich.console import Console
    from rich.progress import Progress

    from postbus._operations.publishing import Draft

    ends = moment("--deadline", deadline)
    draft = Draft(
        type_name,
        payload,
        topic=topic,
        key=key,
        id=id,
        task_id=task,
        to=to,
        starts_task=start,
        deadline=ends,
        tenant=tenant,
    )
    is_quiet = file is None or not sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, disable=is_quiet) as progress:
        rows = [draft.row()] if file is None else _read(file, draft, progress)
        new, unrouted = with_database(dsn, partial(_store, rows=rows, progress=progress))

    repeats = len(rows) - new
    if as_json:
        messages = [{"message_id": row.message_id, "task_id": row.task_id} for row in rows]
        print_json({"published": new, "duplicates": repeats, "unrouted": unrouted.total, "messages": messages})
    elif not rows:
        say("Published nothing: the file is empty.")
    elif file is None:
        say(one_line(rows[0].task_id if start else rows[0].message_id))
        if repeats:
            note(f"That {'task' if start else 'message'} exists already, and stays as it was.")
    else:
        done = f"Started {counted(new, 'task')}" if start else f"Published {counted(new, 'message')}"
        say(f"{done}." + (f" Skipped {counted(repeats, 'line')} whose id exists already." if repeats else ""))
    for reason in unrouted.reasons:
        note(reason)


def _read(file: str, defaults: "Draft", progress: "Progress") -> list["MessageRow"]:
    from postbus._tools.cli.jsonl import read_rows

    source, name = (0, "Standard input") if file == "-" else (file, file)
    try:
        # Bytes that are no UTF-8 are kept until the check of their line, which can then be named.
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=file != "-") as lines:
            return read_rows(name, progress.track(lines, description="Reading"), defaults)
    except OSError as error:
        raise InvalidInput(f"Cannot read {name}: {error.strerror}.") from None


async def _store(db: "Database", rows: list["MessageRow"], progress: "Progress") -> "tuple[int, Unrouted]":
    """Returns how many of the messages were new, and those that nobody takes."""
    from postbus._operations import publishing
    from postbus.recovery.explain.unrouted import unrouted_among

    bar = progress.add_task("Publishing", total=len(rows))
    receipts = await publishing.publish(db, rows, lambda count: progress.update(bar, completed=count))
    new = sum(not receipt.duplicate for receipt in receipts)
    unrouted = list({receipt.message_id for receipt in receipts if receipt.unrouted})
    return new, await db.transact(partial(unrouted_among, message_ids=unrouted))
