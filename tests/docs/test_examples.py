"""The examples, run as their docstrings say."""

import re
import shlex
from asyncio.subprocess import PIPE

import pytest

from tests.support import forks


@pytest.fixture
async def python(dsn):
    started = []

    async def start(*arguments):
        process = await forks.python(*arguments, env={"POSTBUS_DSN": dsn}, stdout=PIPE)
        started.append(process)
        return process

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def output(process):
    text = (await process.communicate())[0].decode()
    assert process.returncode == 0, text
    return text


async def test_a_refund_outlives_its_process_and_is_assessed_and_paid_once(python, sql):
    first = await python("examples/approval.py", "7")
    before = (await first.stdout.readuntil(b" true\n")).decode()
    first.kill()
    (amount,) = re.findall(r"Assessed order 7 at ([\d.]+) EUR", before)

    (approve,) = re.findall(r"To approve: (.*)", before)
    await output(await python("-m", *shlex.split(approve)))
    after = await output(await python("examples/approval.py", "7"))

    assert after.splitlines() == [f"Paid {amount} EUR for order 7.", f"Order 7: refunded {amount} EUR."]
    assert await sql.rows("SELECT task_id, result FROM postbus.tasks") == [("refund-7", f"refunded {amount} EUR")]


async def test_a_refund_that_is_declined_is_not_paid(python):
    process = await python("examples/approval.py", "8")
    wait_id = (await process.stdout.readuntil(b" true\n")).split()[-2].decode()
    await output(await python("-m", "postbus", "answer", wait_id, "false"))
    assert (await output(process)).splitlines() == ["Order 8: declined."]


async def test_a_refund_that_nobody_decides_expires(python):
    printed = await output(await python("examples/approval.py", "9", "--patience", "0.2"))
    assert printed.splitlines()[-1] == "Order 9: expired."


@pytest.mark.slow
async def test_a_thousand_parts_are_each_counted_once(python, sql):
    assert "78,498 primes below 1,000,000, in 1,000 parts" in await output(await python("examples/fan_out.py"))
    handled = await sql.rows("SELECT agent, count(*) FROM postbus.handled GROUP BY agent ORDER BY agent")
    assert handled == [("PrimeCounter", 1000), ("PrimeTally", 1001)]


@pytest.mark.slow
async def test_an_order_that_cannot_be_shipped_is_taken_back(python):
    _, *calls, last = (await output(await python("examples/order.py"))).splitlines()
    assert [call.split()[0] for call in calls] == ["reserve", "charge", "ship", "recall", "refund", "release"]
    assert last == "The order is failed."


@pytest.mark.slow
async def test_research_that_its_budget_paused_goes_on_with_the_printed_command(python, sql):
    process = await python("examples/research.py", "--tokens", "1000", "--patience", "10")
    (command,) = re.findall(r"To raise the budget: (.*)", (await process.stdout.readline()).decode())
    await sql.until_count("tasks WHERE parent_id IS NULL AND status = 'paused'", 1)
    await sql.skip(600)
    await output(await python("-m", *shlex.split(command)))
    assert await output(process) == "18 findings; 2 sub-jobs were stopped.\n"
