"""`postbus run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from postbus._tools.cli.options import DsnOption, JsonOption, NewTenantOption, allow_imports_from_here, resolve_dsn


def run(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The team, in YAML or JSON.")],
    task: Annotated[str | None, typer.Option("--task", metavar="TEXT", help="What the team is to do.")] = None,
    id: Annotated[
        str | None, typer.Option("--id", metavar="TASK", help="The task's id. One that exists is taken up.")
    ] = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="Continue this conversation, such as an earlier task's.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Replaces the file's top-level model.")] = None,
    tenant: NewTenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a team from a file, and print what is said.

    If it is interrupted, run it again with the same --id. No finished model or tool call is repeated.
    """
    if task is None and id is None:
        context.fail("Give --task TEXT to start a task, or --id TASK to take one up.")
    if task is not None and not task.strip():
        context.fail("--task is empty. Say what the team is to do.")

    import asyncio

    from postbus._bus import Bus
    from postbus._tools.cli.run_display import converse
    from postbus.agents.teams import load_team

    allow_imports_from_here()  # for the tools and classes that the file names
    os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")  # the banner would land in the middle of the conversation
    team = load_team(file, model=model)
    again = ["postbus", "run", str(file), *(["--model", model] if model else [])]
    bus = Bus(resolve_dsn(dsn), agents=team.agents)
    try:
        asyncio.run(converse(bus, team, task, task_id=id, key=key, tenant=tenant, again=again, as_json=as_json))
    except KeyboardInterrupt:
        raise typer.Exit(1) from None
