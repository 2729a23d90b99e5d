"""`postbus worker`: finding the bus, stopping, and the supervisor."""

import os
import signal
import sys

import psutil
import pytest

from postbus._tools.cli.options import load_bus
from tests.apps.repair_shop import Essay, Part, bench
from tests.support import until
from tests.support.cli import Cli, bus_fixture, cli_fixture  # noqa: F401

APP = "tests.apps.repair_shop:bus"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes `my_app.py` into the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield (tmp_path / "my_app.py").write_text
    sys.modules.pop("my_app", None)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_wrong_target_lists_the_buses_found(module):
    module("from postbus import Bus\nmain = Bus()\nspare = Bus()\nnumber = 1")
    cli = Cli("postgresql://unused")

    assert "Use my_app:main or my_app:spare" in await cli.fails("worker", "my_app:bus")
    assert "Use my_app:main or my_app:spare" in await cli.fails("worker", "my_app", status=2)
    assert "not a Bus" in await cli.fails("worker", "my_app:number")
    assert "as in src.my_app:main" in await cli.fails("worker", "src/my_app.py:main", status=2)
    assert "no module 'my_ap'" in await cli.fails("worker", "my_ap:bus")
    assert "It has: Coordinator" in await cli.fails("worker", APP, "--agent", "Nobody")


def test_a_missing_import_of_the_module_is_not_blamed_on_its_name(module):
    module("import not_installed_anywhere")

    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        load_bus("my_app:bus", None)


def test_the_option_beats_the_bus_which_beats_the_environment(module, monkeypatch):
    module("from postbus import Bus\nown = Bus('postgresql://own')\nplain = Bus()")
    monkeypatch.setenv("POSTBUS_DSN", "postgresql://environment")

    assert load_bus("my_app:plain", None)._dsn == "postgresql://environment"
    assert load_bus("my_app:own", None)._dsn == "postgresql://own"
    assert load_bus("my_app:own", "postgresql://option")._dsn == "postgresql://option"


async def test_a_worker_keeps_to_its_agents_and_concurrency_and_drains_on_ctrl_c(bus, sql, workers):
    bench.set("hang-slow")
    await bus.publish_many([Part(name="slow")] * 3)
    await bus.publish(Essay())
    worker = await workers.start(APP, "--agent", "Maker", "--concurrency", "2", fresh=True)
    await until(lambda: len(bench.calls()) == 2)

    worker.send_signal(signal.SIGINT)
    await until(lambda: "Stopping" in workers.log())
    bench.clear("hang-slow")

    assert await worker.wait() == 0
    assert bench.calls() == ["slow", "slow"]
    assert await sql.count("handled") == 2


@pytest.mark.parametrize("processes", ["1", "2"])
async def test_a_second_signal_hands_back_at_once(bus, sql, workers, processes):
    bench.set("hang-slow")
    await bus.publish(Part(name="slow"))
    worker = await workers.start(APP, "--drain-timeout", "600", "--processes", processes)
    await until(bench.calls)
    await sql.until_count("workers", int(processes))

    os.killpg(worker.pid, signal.SIGTERM)  # as systemd does; the supervisor's own must not count as a second
    await until(lambda: workers.log().count("Stopping") == int(processes))
    await sql.until_count("workers", 1)
    assert await sql.column("SELECT status FROM postbus.pending") == ["running"]
    worker.send_signal(signal.SIGTERM)

    assert await worker.wait() == 0
    assert await sql.rows("SELECT status, attempts FROM postbus.pending") == [("ready", 0)]


async def test_the_supervisor_replaces_a_child_and_leaves_none_behind_when_killed(bus, sql, workers):
    supervisor = await workers.start(APP, "--processes", "2", "--drain-timeout", "600")
    await sql.until_count("workers", 2)
    victim = await sql.value("SELECT min(pid) FROM postbus.workers")

    os.kill(victim, signal.SIGKILL)
    await sql.until_count(f"workers WHERE pid <> {victim}", 2)
    bench.set("hang-slow")
    await bus.publish(Part(name="slow"))
    await until(bench.calls)
    children = [child.pid for child in psutil.Process(supervisor.pid).children()]
    supervisor.send_signal(signal.SIGKILL)

    await until(lambda: all(map(has_ended, children)))
    assert await sql.column("SELECT status FROM postbus.pending") == ["ready"]


async def test_the_supervisor_fails_if_its_children_cannot_start(workers, tmp_path):
    (tmp_path / "fragile.py").write_text(
        "import multiprocessing, postbus\nassert not multiprocessing.parent_process()\nbus = postbus.Bus()"
    )

    supervisor = await workers.start("fragile:bus", "--processes", "2", env={"PYTHONPATH": str(tmp_path)})

    assert await supervisor.wait() == 1
    assert "before it had started" in workers.log()


async def test_sweep_watch_enforces_deadlines_until_it_is_stopped(bus, sql, workers):
    task = await bus.start(Essay(), deadline=0)
    sweeper = await workers.python("-m", "postbus", "sweep", "--watch")
    await sql.until_status(task, "timed_out")
    sweeper.terminate()

    assert await sweeper.wait() == 0
