"""`postbus demo`."""

import io
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import typer

from postbus._model.errors import PostbusError, Reject
from postbus._tools.cli.options import DsnOption, resolve_dsn
from postbus._tools.cli.output import note

if TYPE_CHECKING:
    from postbus.agents._demo.messages import Submitted


def demo(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...", help="UTF-8 text or Markdown, up to 256 KiB each. By default Postbus's docs."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Let this model, such as openai:gpt-5, write the digests of articles. It is sent their text.",
        ),
    ] = None,
    dsn: DsnOption = None,
) -> None:
    """Watch agents digest text files through a kill -9, an outage and a replay.

    It migrates the database, and leaves its rows there for you to query.
    """
    import asyncio

    from postbus._tools.demo.files import submissions

    texts = submissions(files or [])
    if model is not None:
        _check_model(model)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the texts may hold what the terminal's encoding lacks
    try:
        asyncio.run(_run(resolve_dsn(dsn), texts, model, is_embedded=not dsn))
    except (KeyboardInterrupt, asyncio.CancelledError):
        note("Interrupted. The workers are stopped, and the next run finishes what they left.")
        raise typer.Exit(1) from None


def _check_model(name: str) -> None:
    """Finds a missing extra or key before anything starts, and sends no request."""
    if not name.strip():
        raise typer.BadParameter("it is empty. Pass a name such as openai:gpt-5.", param_hint="--model")
    try:
        from postbus.agents.assistant._models import by_name
    except ModuleNotFoundError as error:
        raise PostbusError(str(error)) from None
    try:
        by_name(name)
    except Reject as error:
        raise PostbusError(str(error)) from None


async def _run(url: str, texts: list["Submitted"], model: str | None, *, is_embedded: bool) -> None:
    import asyncio

    from postbus._db.dsn import Dsn
    from postbus._tools.demo.scenario import Scenario
    from postbus._tools.demo.screen import Screen

    if (task := asyncio.current_task()) and os.name == "posix":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    screen, dsn = Screen(), Dsn.resolve(url)
    scenario = Scenario(url, texts, screen, model)
    is_right = await scenario.run()

    screen.heading("Try next")
    shell = f"{_own_command()} db shell" if is_embedded else f"psql {shlex.quote(_for_psql(dsn.url))}"
    failures = "SELECT task_id, agent, attempt, crashed, error FROM postbus.failures"
    screen.command(f"{shell} -c \"{failures} WHERE task_id LIKE '{scenario.prefix}%' ORDER BY failed_at\"")
    if is_embedded:
        screen.command(f"{_own_command()} show {scenario.prefix}1")
        screen.command(f"{_own_command()} db stop")
    if not is_right:
        raise PostbusError("A count is wrong. See the lines marked WRONG.")


def _own_command() -> str:
    """How to run this installation on this embedded database, in a shell that may have neither set up."""
    script, on_path = Path(sys.argv[0]), shutil.which("postbus")
    if on_path and script.exists() and script.samefile(on_path):
        command = ["postbus"]
    elif script.name == "postbus":
        command = [os.path.join(".", os.path.relpath(script)) if script.is_relative_to(Path.cwd()) else sys.argv[0]]
    else:
        command = [sys.executable, "-m", "postbus"]
    home = os.environ.get("POSTBUS_HOME")
    return (f"POSTBUS_HOME={shlex.quote(home)} " if home else "") + shlex.join(command)


def _for_psql(url: str) -> str:
    """The URL without its password, which psql asks for."""
    parts = urlsplit(url)
    user, at, hosts = parts.netloc.rpartition("@")
    options = [pair for pair in parse_qsl(parts.query) if "password" not in pair[0] and pair[0] != "application_name"]
    query = f"?{urlencode(options, safe='/', quote_via=quote)}" if options else ""
    return f"postgresql://{user.partition(':')[0]}{at}{hosts}{parts.path}{query}"
