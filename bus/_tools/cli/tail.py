"""`postbus tail`."""

import json
import re
from contextlib import suppress
from datetime import UTC
from typing import TYPE_CHECKING, Annotated

import typer

from postbus._model import checks
from postbus._tools.cli.options import DsnOption, TenantOption, with_database
from postbus._tools.cli.output import note, one_line, say

if TYPE_CHECKING:
    import asyncpg

    from postbus._db.database import Database

_PREVIEW = 200


def tail(
    task: Annotated[str | None, typer.Option(metavar="ID", help="Only this task's messages.")] = None,
    types: Annotated[list[str] | None, typer.Option("--type", metavar="NAME", help="Only these types.")] = None,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help="Only this topic, or a prefix ending in *.")] = None,
    key: Annotated[str | None, typer.Option("--key", metavar="KEY", help="Only this key.")] = None,
    sender: Annotated[str | None, typer.Option(metavar="AGENT", help="Only what this agent sent.")] = None,
    last: Annotated[
        int, typer.Option("--last", "-n", min=0, max=100_000, metavar="N", help="Begin with this many past messages.")
    ] = 10,
    follow: Annotated[bool, typer.Option(help="Go on until Ctrl-C.")] = True,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many messages.")] = None,
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON object a line, with the whole payload.")
    ] = False,
) -> None:
    """Follow messages as they are committed."""
    from postbus.recovery.explain.following import Filter, Follower

    named = {"--task": task, "--key": key, "--sender": sender}
    for option, value in [*named.items(), *(("--type", name) for name in types or ())]:
        if value is not None:
            checks.text(option, value)
    wanted = Filter(task, types or None, None if topic is None else checks.topic_pattern(topic), key, sender, tenant)
    shown = 0

    def show_and_go_on(row: "asyncpg.Record") -> bool:
        nonlocal shown
        say(_json_line(row) if as_json else _line(row))
        shown += 1
        return shown != limit

    async def work(db: "Database") -> None:
        follower = Follower(db, wanted, None if as_json else _PREVIEW + 1)
        async for row in follower.past(last):
            if not show_and_go_on(row):
                return
        if follow:
            note(f"Following {db.dsn.place}. Ctrl-C stops.")
            async for row in follower.new():
                if not show_and_go_on(row):
                    return

    with suppress(KeyboardInterrupt):
        with_database(dsn, work)


def _line(row: "asyncpg.Record") -> str:
    details = {
        "topic": row["topic"] != row["type"] and row["topic"],
        "tenant": row["tenant"],
        "task": row["task_id"],
        "key": row["key"] not in (row["task_id"], "default") and row["key"],
        "from": row["sender"],
        "to": row["recipient"],
    }
    payload = row["payload"] if len(row["payload"]) <= _PREVIEW else f"{row['payload'][: _PREVIEW - 3]}..."
    at = f"{row['published_at'].astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3]
    parts = [f"{at}Z", row["type"], *(f"{name}={value}" for name, value in details.items() if value), payload]
    return one_line("  ".join(parts))


def _json_line(row: "asyncpg.Record") -> str:
    """The payload's own text goes in, since parsing it would round its numbers."""
    fields = dict(row) | {"published_at": row["published_at"].isoformat()}
    # In JSON, a raw line break or tab can only be white space, and anything past ASCII only part of a string.
    payload = re.sub("[\r\n\t]", " ", fields.pop("payload"))
    payload = re.sub("[^ -~]+", lambda found: json.dumps(found[0])[1:-1], payload)
    return f'{json.dumps(fields)[:-1]}, "payload": {payload}}}'
