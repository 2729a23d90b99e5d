"""Database URLs as providers write them, and errors that never show a password."""

import asyncio
import socket
import traceback
from urllib.parse import parse_qs, urlsplit

import pytest
from pydantic import BaseModel
from sqlalchemy import text

from postbus import Agent, Bus, DatabaseUnavailable, InvalidInput, Message, handler
from postbus._db.dsn import Dsn
from tests.support import running
from tests.support.proxy import Proxy


class Hello(Message):
    pass


def with_options(dsn, options):
    return f"{dsn}{'&' if '?' in dsn else '?'}{options}"


@pytest.fixture
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg", "postgresql+psycopg"])
async def test_providers_urls_connect(scheme, dsn, sql, monkeypatch):
    class Greeter(Agent):
        @handler
        async def on_hello(self, message: Hello, ctx):
            ctx.complete(await (await ctx.session()).scalar(text("SHOW application_name")))

    bus = Bus(agents=[Greeter])
    options = "sslmode=prefer&channel_binding=prefer&connect_timeout=10&application_name=my%20app"
    monkeypatch.setenv("POSTBUS_DSN", with_options(f"{scheme}:{dsn.partition(':')[2]}", options))
    async with bus:
        task = await bus.start(Hello())
        await bus.run_until_idle()
        assert await task.result() == "my app"


def test_several_hosts_mean_the_primary_and_security_options_are_kept():
    dsn = Dsn.resolve("postgres://u:p%40ss@one:5432,two:5433/db?ssl=require")
    assert urlsplit(dsn.url).netloc == "u:p%40ss@one:5432,two:5433"
    options = parse_qs(urlsplit(dsn.url).query)
    assert (options["sslmode"], options["target_session_attrs"]) == (["require"], ["read-write"])
    assert "p%40ss" not in repr(dsn)


@pytest.mark.parametrize("option", ["pooler=transaction", "pgbouncer=true"])
async def test_the_setting_for_poolers_also_works_without_one(option, dsn, sql):
    class Greeter(Agent):
        @handler
        async def on_hello(self, message: Hello, ctx):
            prepared = "SELECT count(*) FROM pg_prepared_statements"
            ctx.complete(await (await ctx.session()).scalar(text(prepared)))

    async with running(Bus(with_options(dsn, option), agents=[Greeter])) as bus:
        assert await (await bus.start(Hello())).result(timeout=30) == 0
        assert await sql.value("SELECT pooled FROM postbus._workers")


@pytest.mark.parametrize(
    "form",
    [
        "127.0.0.1:{bad},127.0.0.1:{good}/{name}?",
        "/{name}?host=127.0.0.1,127.0.0.1&port={bad},{good}&",
        "/{name}?host=127.0.0.1:{good}&host=127.0.0.1:{bad}&",
        "127.0.0.1:{bad}/{name}?port={good}&",
    ],
)
async def test_a_silent_host_does_not_hide_the_others(form, dsn):
    async with Proxy(dsn) as bad, Proxy(dsn) as good:
        bad.freeze()
        parts = urlsplit(good.url)
        place = form.format(bad=urlsplit(bad.url).port, good=parts.port, name=parts.path[1:])
        user = parts.netloc.rpartition("@")[0]
        async with asyncio.timeout(60), Bus(f"postgresql://{user}@{place}connect_timeout=100") as bus:
            await bus.publish(Hello())


async def test_when_no_host_will_do_each_ones_reason_is_given(dsn, closed_port):
    async with Proxy(dsn) as proxy:
        url = proxy.url.replace(proxy.address, f"127.0.0.1:{closed_port},{proxy.address}")
        with pytest.raises(DatabaseUnavailable, match=r"host 1: .*failed.*; host 2: .*target_session_attrs"):
            await Bus(f"{url}&target_session_attrs=standby").migrate()


@pytest.mark.parametrize(
    "option",
    [
        "channel_binding=require",
        "require_auth=scram-sha-256",
        "sslmode=always",
        "sslrootcert=missing.crt&sslmode=verify-full",
        "sslrootcert=system&sslmode=require",
        "connect_timeout=x",
        "statement_timeout=soon",
        "pooler=yes",
    ],
)
async def test_a_parameter_that_cannot_be_honoured_is_named(option, dsn):
    with pytest.raises(InvalidInput, match=option.partition("=")[0]):
        await Bus(with_options(dsn, option)).migrate()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:s3cret@127.0.0.1:{port}/db",
        "postgresql://user@127.0.0.1:{port}/db?password=s3cret",
        "postgresql://user:s3cret/x@127.0.0.1:{port}/db",
        "postgresql://user:x@s3cret@127.0.0.1:{port}/db",
        "postgresql://user:s3cret?x@127.0.0.1:{port}/db",
        "postgresql://user:1#s3cret@127.0.0.1:{port}/db",
        "postgresql://user:[s3cret@127.0.0.1:{port}/db",
        "host=127.0.0.1 port={port} password=s3cret",
    ],
)
async def test_no_error_shows_the_password(url, closed_port):
    with pytest.raises((DatabaseUnavailable, InvalidInput), match="URL") as raised:
        async with Bus(url.format(port=closed_port)):
            pass
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


async def test_the_library_never_falls_back_on_the_embedded_database():
    with pytest.raises(InvalidInput, match="set POSTBUS_DSN"):
        await Bus().run()


async def test_a_database_that_defaults_to_serializable_works(dsn, sql):
    class Count(BaseModel):
        n: int = 0

    class Counter(Agent[Count]):
        @handler
        async def on_hello(self, message: Hello, ctx):
            self.state.n += 1
            if self.state.n % 2:
                await ctx.session()

    name = await sql.value("SELECT current_database()")
    await sql.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    async with Bus(dsn, agents=[Counter]) as bus:
        await bus.publish_many([Hello()] * 4)
        await bus.run_until_idle()
    assert await sql.value("SELECT state FROM postbus.agent_states") == {"n": 4}
