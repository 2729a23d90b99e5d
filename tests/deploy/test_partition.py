"""Postgres and two workers, each in a network namespace of its own. The machine's own network is not touched."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from postbus import Bus
from tests.support import ROOT, until
from tests.support.deployments import cluster, run, run_privileged, tool
from tests.support.scene import APP, staged
from tests.support.traffic import traffic

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

_DROP_ALL = """
table inet cut {
    chain in { type filter hook input priority 0; policy drop; }
    chain out { type filter hook postrouting priority 0; policy drop; }
}
"""


@contextmanager
def namespace():
    name = f"postbus-test-{secrets.token_hex(4)}"
    run_privileged("ip", "netns", "add", name)
    try:
        yield name
    finally:
        run("ip", "netns", "delete", name)


def wire(hub, spoke, number):
    """Returns the hub's address on the new link."""
    link = f"link{number}"
    run_privileged("ip", "-n", hub, "link", "add", link, "type", "veth", "peer", "name", link, "netns", spoke)
    for end, name in enumerate((hub, spoke), 1):
        run("ip", "-n", name, "address", "add", f"10.0.{number}.{end}/24", "dev", link)
        run("ip", "-n", name, "link", "set", link, "up")
    return f"10.0.{number}.1"


@contextmanager
def worker_in(name, dsn, folder):
    command = [tool("ip"), "netns", "exec", name, sys.executable, "-m", "postbus", "worker", APP]
    env = os.environ | {"POSTBUS_DSN": dsn, "TEST_FOLDER": str(folder)}
    with subprocess.Popen(command, cwd=ROOT, env=env) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_a_worker_that_is_cut_off_commits_nothing_and_comes_back(tmp_path):
    with namespace() as hub, namespace() as near, namespace() as far, cluster() as server, ExitStack() as processes:
        nft = ("ip", "netns", "exec", far, tool("nft"))
        run_privileged(*nft, "list", "ruleset")
        urls = {name: server.url.replace("127.0.0.1", wire(hub, name, n)) for n, name in enumerate((near, far))}
        server.create()
        server.configure(listen_addresses="10.0.0.1,10.0.1.1")
        server.admit("host all all 10.0.0.0/16 trust")
        server.start(namespace=hub)
        await Bus(server.local_url).migrate()

        async with staged(server.local_url, tmp_path) as scene:
            cut_off = processes.enter_context(worker_in(far, urls[far], tmp_path))
            await scene.errand("plain", "pause publish")
            await scene.errand("sql", "deposit publish pause")
            await scene.until_noted("paused", times=2, timeout=90)
            old_name = await scene.name_of(cut_off)
            other = processes.enter_context(worker_in(near, urls[near], tmp_path))
            await until(lambda: scene.name_of(other), 90)

            async def has_joined_again():
                return await scene.name_of(cut_off) not in (None, old_name)

            async with traffic(scene, server.local_url) as flow:
                run(*nft, "-f", "-", stdin=_DROP_ALL)
                scene.release(process=cut_off)
                await scene.until_noted("paused", times=4, timeout=90)
                await flow.flows()
                # The cut-off worker's late commits arrive while its successor is still at work.
                run(*nft, "delete", "table", "inet", "cut")
                await until(has_joined_again, 90)
                scene.release()

            assert scene.noted("ended", "plain") == scene.noted("ended", "sql") == [cut_off.pid, other.pid]
            assert (await scene.receipts())[-2:] == [("plain", other.pid), ("sql", other.pid)]
            assert await scene.sql.count("messages WHERE type = 'Receipt'") == len(flow.published) + 2
            assert await scene.sql.value("SELECT balance FROM account") == 1

            other.terminate()
            await until(lambda: other.poll() is not None)
            await scene.errand("probe")
            await scene.at_rest()
            assert scene.noted("ended", "probe") == [cut_off.pid]
