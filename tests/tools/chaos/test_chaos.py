"""`postbus chaos`: a short seeded trial, and what it must leave alone."""

import asyncio
import json
import os
import secrets
import signal
import sys
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest

from postbus._tools.chaos import trial
from postbus._tools.embedded import Server
from postbus._tools.urls import changed_url
from tests.support import until
from tests.support.cli import Cli
from tests.support.flaws import rewritten
from tests.tools.chaos.trials import BRIEFLY, after_setup, database_of, exists, processes_of

pytestmark = pytest.mark.timeout(400)

CHECKS = ("lost", "duplicated", "out_of_order", "overlapping", "stranded", "steps_rerun", "diverged", "unexpected")


def postmaster_of(scratch):
    (pid_file,) = scratch.glob("*/server/postgres-data/postmaster.pid")
    return psutil.Process(int(pid_file.read_text().split()[0]))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
async def test_a_short_seeded_trial_has_every_fault_and_loses_nothing(scratch, tmp_path, monkeypatch):
    monkeypatch.setenv("POSTBUS_HOME", str(tmp_path / "users-own"))
    result = await Cli(None).run("chaos", "--seed", 7, "--duration", 5, "--json")

    report = json.loads(result.out)
    assert [report[check] for check in CHECKS] == [0] * len(CHECKS), result.out
    assert (result.status, report["passed"], report["inconclusive"], report["kept"]) == (0, True, [], None)
    faults = report["faults"]
    assert (faults["worker_kills"], faults["postgres_crashes"]) == (3, 1)
    # These can miss, as when a crash takes the connections first, and are then not counted.
    may_miss = {"swallowed_answers", "terminated_connections", "freezes_past_takeover"}
    assert {kind for kind, count in faults.items() if not count} < may_miss
    assert all(report["work"][name] for name in ("asks_answered", "timers_fired", "failed_attempts"))
    assert report["not_exercised"] == []
    assert all(promise["status"] == "held" and promise["exercised"] for promise in report["promises"].values())
    assert "Injecting faults" in result.err
    assert "Trying again" not in result.err
    assert (processes_of(scratch), list(scratch.iterdir())) == ([], [])
    assert not (tmp_path / "users-own").exists()


async def test_wrong_usage_is_refused_at_once(dsn):
    assert "never crashed" in await Cli(dsn).fails("chaos", "--crashes", 1, status=2)
    for duration in ("0", "nan", "inf", "soon"):
        assert "--duration" in await Cli(dsn).fails("chaos", "--duration", duration, status=2)
    assert "--dsn" in await Cli(None).fails("chaos", "--dsn", "", status=2)
    assert "cannot be read" in await Cli("mysql://somewhere").fails("chaos")


@pytest.fixture
async def role(dsn, sql):
    """The name and the URL of a new role with no rights."""
    name, parts = f"postbus_test_{secrets.token_hex(6)}", urlsplit(dsn)
    await sql.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'a secret'")
    yield name, parts._replace(netloc=f"{name}:a%20secret@{parts.netloc.rpartition('@')[2]}").geturl()
    await sql.execute(f"DROP ROLE {name}")


async def test_a_role_that_may_not_create_databases_is_told_so(role, scratch):
    name, url = role
    error = await Cli(url).fails("chaos")
    assert f"ALTER ROLE {name} CREATEDB" in error
    assert "secret" not in error
    assert (processes_of(scratch), list(scratch.iterdir())) == ([], [])


@pytest.mark.slow
async def test_on_a_shared_server_it_needs_only_createdb_and_harms_nobody(role, sql, scratch):
    name, url = role
    await sql.execute(f"ALTER ROLE {name} CREATEDB CONNECTION LIMIT 20")
    assert "Use fewer --workers" in await Cli(url).fails("chaos")
    await sql.execute(f"ALTER ROLE {name} CONNECTION LIMIT -1")

    # Only their database tells these from its victims.
    names = [f"postbus-chaos-{kind}-{n}" for kind in ("worker", "publisher") for n in range(3)]
    bystanders = [await asyncpg.connect(changed_url(url, application_name=name)) for name in names]
    try:
        text = await Cli(url).ok("chaos", *BRIEFLY)
        assert [await connection.fetchval("SELECT 1") for connection in bystanders] == [1] * len(names)
    finally:
        for connection in bystanders:
            connection.terminate()
    assert "Passed" in text
    assert ["Postgres", "crashes", "0"] in [line.split() for line in text.splitlines()]
    assert await sql.count("messages") == 0
    assert await sql.value("SELECT count(*) FROM pg_database WHERE datdba = $1::text::regrole", name) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "is_private"),
    [
        ("terminal", signal.SIGINT, False),
        ("terminal", signal.SIGKILL, True),
        ("supervisor", signal.SIGKILL, False),
        ("fork server", signal.SIGKILL, False),
    ],
)
async def test_however_it_is_ended_it_leaves_nothing_behind(victim, number, is_private, dsn, sql, scratch):
    command = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "postbus", "chaos", "--kills", "0", "--workers", "3"),
        *(("--crashes", "0") if is_private else ("--dsn", dsn)),
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    try:
        while not (line := await command.stderr.readline()).startswith(b"Injecting"):
            assert line
        (supervisor,) = psutil.Process(command.pid).children()
        (fork_server,) = supervisor.children()
        remains = postmaster_of(scratch) if is_private else database_of(scratch)

        def is_frozen(process):
            return not has_ended(process) and process.status() == psutil.STATUS_STOPPED

        await until(lambda: any(map(is_frozen, fork_server.children())), 120)
        os.killpg({"terminal": command, "supervisor": supervisor, "fork server": fork_server}[victim].pid, number)
        said = (await command.stderr.read()).decode()
        assert await command.wait() != 0
    finally:
        if command.returncode is None:
            command.kill()
            await command.wait()
    await until(lambda: not processes_of(scratch))
    assert "Traceback" not in said
    assert ("nothing was checked" in said) == (victim != "terminal")
    assert list(scratch.iterdir()) == []
    assert has_ended(remains) if is_private else not await exists(sql, remains)


@pytest.mark.slow
async def test_a_trial_in_which_nothing_is_handled_ends_and_keeps_its_stopped_server(scratch, monkeypatch):
    after_setup(monkeypatch, rewritten("_commit_and_claim", "IF p_want > 0 THEN", "IF false THEN"))
    monkeypatch.setattr(trial, "_STALL_TIMEOUT", 1)
    result = await Cli(None).run("chaos", *BRIEFLY)

    (home,) = scratch.glob("*/server")
    assert result.status == 1
    assert "no deliveries handled" in result.out
    assert "No fault was injected." in result.out
    assert ["fencing", "NOT", "EXERCISED", "0"] in [line.split()[:4] for line in result.out.splitlines()]
    assert f"POSTBUS_HOME={home} postbus db shell" in result.out
    server = Server(home)
    assert server.url() is None
    try:
        connection = await asyncpg.connect(await asyncio.to_thread(server.start))
        assert await connection.fetchval("SHOW fsync") == "on"
        assert await connection.fetchval("SELECT count(*) FROM postbus.handled") == 0
        await connection.close()
    finally:
        server.stop(immediate=True)
