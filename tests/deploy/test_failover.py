"""The primary dies under load, and its synchronous standby is promoted."""

import asyncio

import pytest

from postbus import Bus
from tests.support import until
from tests.support.deployments import cluster
from tests.support.proxy import Proxy
from tests.support.scene import staged
from tests.support.traffic import traffic

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.mark.parametrize("its_host", ["refuses", "is silent"])
async def test_a_failover_loses_nothing_and_doubles_nothing(its_host, tmp_path):
    with cluster() as primary, cluster() as standby:
        primary.create()
        primary.start()
        await Bus(primary.url).migrate()
        standby.create_as_standby_of(primary)
        standby.start()
        async with staged(primary.url, tmp_path) as scene, Proxy(primary.url) as proxy:
            await scene.sql.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            await scene.sql.execute("SELECT pg_reload_conf()")
            await until(lambda: scene.sql.value("SELECT sync_state = 'sync' FROM pg_stat_replication"))
            both = proxy.url.replace(proxy.address, f"{proxy.address},{standby.address}")
            workers = [await scene.worker(dsn=both) for _ in range(2)]
            await scene.errand("job", "step deposit pause")
            await scene.until_noted("paused")

            async with traffic(scene, both):
                if its_host == "is silent":
                    proxy.freeze()
                await asyncio.to_thread(primary.crash)
                await asyncio.to_thread(standby.promote)
                scene.dsn = standby.url
                await scene.connect()
                scene.release()

            assert len(scene.noted("paid", "job")) == 1
            assert await scene.sql.value("SELECT balance FROM account") == 1
            assert [worker.returncode for worker in workers] == [None, None]
