"""Reads a database URL as hosting providers write it, and connects without ever showing the password."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, TypeAlias
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import asyncpg

from postbus._errors import DatabaseUnavailable, InvalidInput

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

_FORM = "Write it as postgresql://user:password@host:5432/database, with the password percent-encoded."
# libpq settings that asyncpg lacks, with the values that ask for nothing more than asyncpg does.
_HARMLESS = {"channel_binding": ("disable", "prefer"), "gssencmode": ("disable", "prefer")}


@dataclass(frozen=True)
class Dsn:
    url: str = field(repr=False)
    place: str  # host and database, safe to print
    timeout: float

    @classmethod
    def resolve(cls, url: str | None) -> Self:
        url = url or os.environ.get("POSTBUS_DSN")
        if not url:
            raise InvalidInput(
                "No database is named. Pass a URL as dsn or set POSTBUS_DSN; "
                "`postbus db url` prints that of the embedded database."
            )
        try:
            return cls._parse(url.strip())
        except InvalidInput:
            raise
        except ValueError:  # its text may quote the password
            raise InvalidInput(f"The database URL cannot be read. {_FORM}") from None

    @classmethod
    def _parse(cls, url: str) -> Self:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query, strict_parsing=True))
        stray_at = parts.netloc.count("@") > 1 or "@" in "".join([parts.path, parts.fragment, *options])
        if parts.scheme.partition("+")[0] not in ("postgres", "postgresql") or stray_at:
            raise ValueError
        hosts = parts.netloc.rpartition("@")[2]
        for host in hosts.split(","):
            urlsplit(f"//{host}").port  # noqa: B018 - raises on a port that is no number

        for name, harmless in _HARMLESS.items():
            if (value := options.pop(name, "disable")) not in harmless:
                raise InvalidInput(
                    f"The database URL has {name}={value}, which the asyncpg driver cannot honour. "
                    "Remove it, and use sslmode=verify-full to be sure of the server."
                )
        if "ssl" in options:  # as SQLAlchemy's asyncpg URLs and JDBC spell it
            mode = options.pop("ssl")
            options.setdefault("sslmode", {"true": "verify-full", "false": "disable"}.get(mode.lower(), mode))
        timeout = options.pop("connect_timeout", "0")
        if not timeout.isdigit():
            raise InvalidInput("In the database URL, connect_timeout must be a whole number of seconds.")
        shown_hosts = unquote(hosts) or options.get("host", "the default host")
        if "," in shown_hosts:
            options.setdefault("target_session_attrs", "read-write")
        options.setdefault("application_name", "postbus")
        return cls(
            url=f"postgresql://{parts.netloc}{parts.path}?{urlencode(options)}",
            place=f"{shown_hosts} (database {unquote(parts.path[1:]) or 'unnamed'})",
            timeout=int(timeout) or 10,
        )

    async def connect(self) -> Connection:
        try:
            return await asyncpg.connect(self.url, timeout=self.timeout)
        except (asyncpg.UndefinedObjectError, asyncpg.ClientConfigurationError) as error:
            raise InvalidInput(
                f"The database URL has a parameter that cannot be honoured: {error}. Correct or remove it."
            ) from None
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            reason = str(error) or f"no answer in {self.timeout} s"
            raise DatabaseUnavailable(
                f"Cannot connect to Postgres at {self.place}: {reason}. "
                "Check that the server runs and that the URL (dsn, --dsn or POSTBUS_DSN) is right."
            ) from None
