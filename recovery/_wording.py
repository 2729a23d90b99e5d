"""Writes counts, instants and shell commands for people."""

import shlex
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from itertools import islice

UNDER_WAY = (
    "The call may still be under way, and take effect later: a plain `def` runs on in its thread after a cancellation "
    "or a time-out, until it returns or its worker exits, and a request that was sent may yet be served."
)
CANCELLING = "A cancel stops what is left of it, and runs the handlers' clean-ups and the undos that are due."


def counted(count: int, noun: str) -> str:
    plural = "children" if noun == "child" else f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def listed(names: Collection[str], most: int) -> str:
    return ", ".join(map(repr, islice(names, most))) + (" and more" if len(names) > most else "")


def by_status(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def instant(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def excerpt(text: str) -> str:
    """Sets off an error or a state, so that no line of it passes for one of ours."""
    lines = (text if len(text) <= 2000 else f"{text[:2000]}...").split("\n")
    return "\n".join(f"  | {line}" for line in lines)


def quoted(word: str) -> str:
    """One shell word on one line, with nothing in it that a terminal would act on."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (c if c.isprintable() and c not in "'\\" else "".join(f"\\x{b:02x}" for b in c.encode()) for c in word)
    return f"$'{''.join(spelled)}'"


def command(name: str, *arguments: str, **options: str | bool | None) -> str:
    """A `postbus` command line. An option that is True is a flag, and one that is None is left out."""
    flags = []
    for option, value in options.items():
        if value:
            flags += [f"--{option.replace('_', '-')}", *([] if value is True else [value])]
    looks_like_option = any(argument.startswith("-") for argument in arguments)
    words = [*flags, "--", *arguments] if looks_like_option else [*arguments, *flags]
    return " ".join(["postbus", name, *map(quoted, words)])


def settle_commands(message_id: str, step: str, agent: str, key: str, ref: str | None) -> tuple[str, str]:
    """For a step that took effect, and for one that did not."""
    return (
        command("settle", message_id, step, agent=agent, key=key, ref=ref, result="JSON"),
        command("settle", message_id, step, agent=agent, key=key, ref=ref, not_done=True),
    )
