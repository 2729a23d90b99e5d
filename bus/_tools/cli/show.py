"""`postbus show` and `explain`."""

import os
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, TypeAlias

import typer

from postbus._tools.cli.options import DsnOption, JsonOption, TaskArgument, with_database
from postbus._tools.cli.output import note, one_line, print_json, safe, say, tinted
from postbus.recovery._wording import by_status, command, counted, instant, listed

Row: TypeAlias = dict[str, Any]

_DEEPEST_INDENT = 8  # messages; deeper ones stay in this column and are numbered


def show(
    task: TaskArgument,
    tracebacks: Annotated[bool, typer.Option("--tracebacks", help="Print each failure's traceback.")] = False,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a task's causal tree, with steps and errors, and its children and undo messages."""
    from postbus.recovery.explain.history import history

    found = with_database(dsn, lambda db: history(db, task))
    if as_json:
        print_json(found)
    else:
        typer.echo("\n".join(_Tree(found, tracebacks).lines()))


def explain(task: TaskArgument, dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """Say why a task has not completed, and how to mend it."""
    from postbus.recovery.explain.findings import explain

    explanation = with_database(dsn, lambda db: explain(db, task))
    if as_json:
        print_json(explanation)
        return
    typer.echo(f"Task {one_line(task)}: {tinted(explanation.status)}")
    for finding in explanation.findings:
        say(f"\n{finding.text}")
        for line in finding.commands:
            say(f"  {line}")
    if dsn and dsn != os.environ.get("POSTBUS_DSN"):  # the URL may hold a password, so the commands leave it out
        note("\nThese commands need your --dsn too.")


class _Tree:
    """The tree is walked with a stack of its own, since a chain may be deeper than Python's."""

    def __init__(self, task: Row, tracebacks: bool) -> None:
        self._task = task
        self._tracebacks = tracebacks
        # Messages by their cause: (message, agent, key), else (message,) if no delivery sent them, else ().
        self._caused: dict[tuple[str, ...], list[Row]] = defaultdict(list)
        places: set[tuple[str, ...]] = set()
        for message in task["messages"]:
            cause = message["caused_by"]
            sender = (cause, message["sender"], message["sender_key"])
            self._caused[sender if sender in places else (cause,) if (cause,) in places else ()].append(message)
            places.add((message["message_id"],))
            places.update((message["message_id"], each["agent"], each["key"]) for each in message["deliveries"])

    def lines(self) -> Iterator[str]:
        yield from self._heading()
        yield ""
        stack = [self._message(root, 0) for root in reversed(self._caused[()])]
        while stack:
            item = next(stack[-1], None)
            if item is None:
                stack.pop()
            elif isinstance(item, str):
                yield item
            else:
                stack.append(self._message(*item))
        yield from self._children()
        yield from self._undos()
        if self._task["log"]:
            yield "\nWhat people did:"
        for entry in self._task["log"]:
            detail = f": {one_line(entry['detail'])}" if entry["detail"] else ""
            actor = f" by {one_line(entry['actor'])}" if entry["actor"] else ""
            yield f"  {self._at(entry['at'])}  {entry['event']}{actor}{detail}"

    def _heading(self) -> Iterator[str]:

        task = self._task
        yield f"Task {one_line(task['task_id'])}: {tinted(task['status'])}"
        whole, own = _spent(task["tokens"], task["cost"]), _spent(task["own_tokens"], task["own_cost"])
        is_shared = (task["tokens"], task["cost"]) != (task["own_tokens"], task["own_cost"])
        facts = {
            "tenant": task["tenant"],
            "parent": task["parent_id"],
            "created": f"{instant(task['created_at'])}, which the times below count from",
            "finished": task["finished_at"] and self._at(task["finished_at"]),
            "deadline": task["deadline"] and instant(task["deadline"]),
            "spent": f"{whole} with its descendants; {own or 'nothing'} by itself" if is_shared else whole,
            "unpriced": task["unpriced_model"]
            and f"{task['unpriced_model']} has no known price, so a cost budget pauses the task: see `postbus price`",
            "progress": task["progress_preview"],
            "result": task["result_preview"],
            "error": task["error"],
        }
        yield from (f"  {name:<9}{one_line(value)}" for name, value in facts.items() if value)

    def _children(self) -> Iterator[str]:
        children = self._task["children"]
        if children["total"]:
            yield f"\n{counted(children['total'], 'child')}: {by_status(children['counts'])}"
        for child in children["items"]:
            parts = [child["type"], _spent(child["tokens"], child["cost"]), child["error"] or child["progress_preview"]]
            yield f"  {one_line(child['task_id'])}  {tinted(child['status'])}  {_joined(parts)}".rstrip()
        if more := children["total"] - len(children["items"]):
            yield f"  and {more:,} more: {command('tasks', parent=self._task['task_id'], limit=str(children['total']))}"

    def _undos(self) -> Iterator[str]:
        if self._task["undos"]:
            yield "\nUndo messages, in the order in which they go out:"
        for undo in self._task["undos"]:
            at = undo["published_at"] and self._at(undo["published_at"])
            parts = [undo["type"], undo["message_id"], at, undo["payload_preview"]]
            yield f"  {one_line(undo['step'])}  {tinted(undo['status'])}  {_joined(parts)}"

    def _message(self, message: Row, depth: int) -> Iterator[str | tuple[Row, int]]:
        """The message's lines, and in their places the messages that it caused."""
        indent, message_id = "    " * min(depth, _DEEPEST_INDENT), message["message_id"]
        title = f"[{depth}] {message['type']}" if depth >= _DEEPEST_INDENT else message["type"]
        parts = [
            title,
            message["topic"] != message["type"] and f"topic {message['topic']}",
            message["recipient"] and f"to {message['recipient']}",
            message_id,
            self._at(message["published_at"]),
            message["payload_preview"],
        ]
        yield indent + _joined(parts)
        if message["unrouted"]:
            yield f"{indent}  -> {tinted('unrouted')}: nobody takes it"
        for delivery in message["deliveries"]:
            yield from (f"{indent}  {line}" for line in self._delivery(delivery))
            yield from ((child, depth + 1) for child in self._caused[message_id, delivery["agent"], delivery["key"]])
        yield from ((child, depth + 1) for child in self._caused[message_id,])

    def _delivery(self, delivery: Row) -> Iterator[str]:

        status, attempts = delivery["status"], delivery["attempts"]
        parts = [
            delivery["reason"] and f"({delivery['reason']})",
            status in ("handled", "dead") and counted(attempts, "attempt"),
            status not in ("handled", "dead") and attempts and counted(attempts, "failed attempt"),
            self._span(delivery["started_at"], delivery["ended_at"]),
            status in ("delayed", "retrying") and f"due {self._at(delivery['run_at'])}",
            status == "running" and f"on {delivery['worker']}",
        ]
        name = delivery["agent"] + ("" if delivery["key"] == self._task["task_id"] else f"/{delivery['key']}")
        yield f"-> {one_line(name)}  {tinted(status)}  {_joined(parts)}".rstrip()
        for failure in delivery["failures"]:
            what = "crashed" if failure["crashed"] else f"attempt {failure['attempt']} failed"
            yield f"  ! {what}  {self._at(failure['failed_at'])}  {one_line(failure['error'])}"
            if self._tracebacks and failure["traceback"]:
                yield from (f"       {line}" for line in safe(failure["traceback"]).splitlines())
        yield from map(self._step, delivery["steps"])

    def _step(self, step: Row) -> str:
        due = step["status"] == "waiting" and step["wake_at"] and self._at(step["wake_at"])
        if step["kind"] == "retry":
            parts = [self._at(step["started_at"]), due and f"next at {due}", step["error"]]
            return f"  ! an attempt of {one_line(step['within'])} failed  {_joined(parts)}"
        parts = [
            step["within"] and f"in {step['within']}",
            self._span(step["started_at"], step["finished_at"]),
            due and f"until {due}",
            step["error"] or (_join(step["join"]) if step["join"] else step["result_preview"]),
        ]
        return f"  * {one_line(step['name'])}  {tinted(step['status'])}  {_joined(parts)}"

    def _at(self, instant: datetime) -> str:
        return f"+{_duration(max((instant - self._task['created_at']).total_seconds(), 0))}"

    def _span(self, start: datetime | None, end: datetime | None) -> str:
        if start and end:
            return f"{self._at(start)}, took {_duration((end - start).total_seconds())}"
        return f"began {self._at(start)}" if start else self._at(end) if end else ""


def _spent(tokens: int, cost: Decimal) -> str:
    return f"{tokens:,} tokens, cost {cost:,f}" if tokens or cost else ""


def _join(join: Row) -> str:
    text = "for " + (f"{join['at_least']:,} of " if join["at_least"] else "") + counted(join["total"], "task")
    text += f": {by_status(join['counts'])}" if join["counts"] else ""
    return text + (f"; yet to end: {listed(join['pending'], 5)}" if join["pending"] else "")


def _joined(parts: list[Any]) -> str:
    return one_line("  ".join(part for part in parts if part))


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3f}s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return (
        f"{days}d{hours}h{minutes:02}m" if days else f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"
    )
