"""`postbus worker`."""

from typing import Annotated

import typer

from postbus._tools.cli.logs import LogFormatOption, LogLevelOption, LogSettings
from postbus._tools.cli.options import BusArgument, BusDsnOption


def worker(
    target: BusArgument,
    concurrency: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Handlers at once, per process. By default the bus's.")
    ] = None,
    processes: Annotated[
        int, typer.Option(min=1, metavar="N", help="Above 1, a supervisor runs that many and restarts those that die.")
    ] = 1,
    agents: Annotated[
        list[str] | None, typer.Option("--agent", metavar="NAME", help="Host only this agent. May be repeated.")
    ] = None,
    drain_timeout: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="SECONDS", help="How long handlers may finish after SIGTERM. By default the bus's."
        ),
    ] = None,
    log_format: LogFormatOption = None,
    log_level: LogLevelOption = None,
    log_payloads: Annotated[bool, typer.Option("--log-payloads", help="Log each message's payload too.")] = False,
    dsn: BusDsnOption = None,
) -> None:
    """Run a bus's agents until SIGTERM or Ctrl-C.

    The first signal lets running handlers finish, and a second hands them back at once.
    """
    from postbus._tools.cli.serving import Settings, serve_alone
    from postbus._tools.cli.supervisor import supervise

    logs = LogSettings(log_format, log_level, log_payloads)
    settings = Settings(target, dsn, concurrency, agents or None, drain_timeout, logs)
    if processes == 1:
        serve_alone(settings)
    else:
        supervise(settings, processes)
