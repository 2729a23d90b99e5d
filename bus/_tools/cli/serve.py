"""`postbus serve`."""

import os
import signal
from importlib.util import find_spec
from typing import Annotated

import typer

from postbus._model.errors import PostbusError
from postbus._tools.cli.logs import LogFormatOption, LogLevelOption, LogSettings
from postbus._tools.cli.options import DsnOption, resolve_dsn
from postbus._tools.cli.output import note

_SHORTEST_GOOD_TOKEN = 16


def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs POSTBUS_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    max_body: Annotated[int, typer.Option(min=1, max=64, metavar="MIB", help="The largest request body.")] = 16,
    log_format: LogFormatOption = None,
    log_level: LogLevelOption = None,
    dsn: DsnOption = None,
) -> None:
    """Serve the HTTP API, the dashboard and metrics.

    With POSTBUS_TOKEN or the read-only POSTBUS_READ_TOKEN set, all but /healthz and /readyz need a token.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise PostbusError("`postbus serve` needs an extra: pip install '/path/to/clone[server]'")

    from postbus._db.dsn import Dsn
    from postbus._tools.cli.serving import STOP_SIGNALS
    from postbus._tools.server.running import Server, listen, url_of
    from postbus._tools.server.settings import Settings

    settings = Settings(
        token=_token("POSTBUS_TOKEN"), read_token=_token("POSTBUS_READ_TOKEN"), max_body=max_body * 2**20
    )
    with listen(host, port, settings) as listening:
        server = Server(Dsn.resolve(resolve_dsn(dsn)), settings)
        LogSettings(log_format, log_level).apply()
        # Uvicorn raises the signal again once it has stopped, which would make a clean stop look like a crash.
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        if any(len(token) < _SHORTEST_GOOD_TOKEN for token in settings.tokens.values()):
            note("A token this short can be guessed. `openssl rand -hex 32` makes a good one.")
        guard = "It needs a token." if settings.tokens else "With no POSTBUS_TOKEN, every local user may use it."
        note(f"Serving on {url_of(listening)} (Ctrl-C stops it). {guard}")
        server.run([listening])


def _token(variable: str) -> str | None:
    """A token that was read from a file may bring a byte order mark and a line's end along."""
    value = os.environ.get(variable)
    return value.lstrip("\ufeff").strip() if value else None
