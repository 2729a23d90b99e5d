"""`postbus waits`, `answer` and `signal`."""

import json
from typing import Annotated, Any

import typer

from postbus._tools.cli.options import DsnOption, JsonOption, TaskArgument, TenantOption, with_database
from postbus._tools.cli.output import note, one_line, print_json, print_result, say
from postbus.recovery._wording import instant


def waits(
    task: Annotated[str | None, typer.Argument(metavar="[TASK]", help="Only the waits of this task.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="At most this many.")] = 50,
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """List what waits for an answer, the oldest first."""
    from postbus._operations.reading.wait_list import list_waits

    page = with_database(dsn, lambda db: list_waits(db, task_id=task, limit=limit, tenant=tenant))
    if as_json:
        print_json([w | {part: json.loads(w[part] or "null") for part in ("details", "schema")} for w in page.items])
    else:
        say("\n\n".join(map(_described, page.items)) or "Nothing waits for an answer.")
    if page.next_cursor:
        note(f"These are the oldest {limit:,}. Raise --limit for more.")


def _described(wait: dict[str, Any]) -> str:
    from postbus._model.schemas import wanted

    heading = f"{wait['wait_id']}  task {wait['task_id']}  {wait['agent']}  {wait['name']}  {instant(wait['asked_at'])}"
    heading += f"  tenant {wait['tenant']}" if wait["tenant"] else ""
    shown = [line for part in ("prompt", "details") if wait[part] for line in wait[part].split("\n")]
    takes = one_line(wanted(wait["schema"])) if wait["schema"] else "any JSON"
    earlier = [f"  Before the question changed, {one_line(wait['earlier_answer'])}"] if wait["earlier_answer"] else []
    return "\n".join([one_line(heading), *(f"  | {line}" for line in shown), *earlier, f"  It takes: {takes}"])


def answer(
    wait: Annotated[str, typer.Argument(metavar="WAIT", help="The wait's id, from `postbus waits` or `explain`.")],
    value: Annotated[str, typer.Argument(metavar="JSON", help="The answer. For an approval, true or false.")],
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer one wait.

    It is refused if the wait has an answer or has ended, or if the value does not fit.
    """
    from postbus._operations import answers

    task = with_database(dsn, lambda db: answers.answer(db, wait, value, tenant))
    print_result(as_json, {"wait_id": wait, "task_id": task}, f"Answered wait {wait} of task {task!r}.")


def signal(
    task: TaskArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name given to ctx.wait_for.")],
    value: Annotated[str, typer.Argument(metavar="JSON", help="The value that it returns.")] = "null",
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The same id twice is one signal.")] = None,
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send a value to a task's ctx.wait_for.

    A signal that nothing awaits yet is kept. To an approval or a Person, it answers the question that is open now.
    """
    from postbus._operations import answers

    sent = with_database(dsn, lambda db: answers.signal(db, task, name, value, id, tenant))
    text = f"Sent {name!r} to task {task!r}. {sent.note or ''}".rstrip()
    print_result(as_json, {"task_id": task, "name": name, **sent._asdict()}, text)
