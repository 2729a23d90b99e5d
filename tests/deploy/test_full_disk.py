"""The disk fills up under load, and later has space again."""

import asyncio
from contextlib import contextmanager

import pytest

from postbus import Bus
from tests.support import until
from tests.support.deployments import account, cluster, run, run_privileged, scratch_folder
from tests.support.scene import staged
from tests.support.traffic import traffic

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

FULL = "No space left on device"


@contextmanager
def small_disk():
    with scratch_folder() as folder:
        options = f"size=64m,uid={account().uid},gid={account().gid}"
        run_privileged("mount", "-t", "tmpfs", "-o", options, "postbus-test", folder)
        try:
            yield folder
        finally:
            run("umount", "--lazy", folder)


def fill(disk):
    with (disk / "ballast").open("wb", buffering=0) as ballast, pytest.raises(OSError, match=FULL):
        while True:
            ballast.write(bytes(2**20))


async def test_while_tables_cannot_grow_work_waits_and_is_charged_nothing(tmp_path):
    with small_disk() as disk, cluster(data=disk / "data") as server:
        server.create(f"--waldir={server.folder / 'wal'}")
        server.start()
        await Bus(server.url).migrate()
        async with staged(server.url, tmp_path) as scene:
            workers = [await scene.worker() for _ in range(2)]
            await scene.sql.execute("CREATE TABLE audit (name text)")
            await scene.sql.execute("CREATE RULE audit AS ON UPDATE TO account DO ALSO INSERT INTO audit VALUES ('x')")
            await scene.errand("job", "pause deposit")  # the first row of `audit` needs a new page
            await scene.until_noted("paused")

            async with traffic(scene, server.url):
                fill(disk)
                await until(lambda: FULL in server.log(), 60)
                scene.release()
                await until(lambda: server.log().count(FULL) >= 50 and "UPDATE account" in server.log(), 60)
                (disk / "ballast").unlink()

            assert await scene.sql.value("SELECT balance FROM account") == 1
            assert [worker.returncode for worker in workers] == [None, None]


async def test_when_the_log_cannot_grow_postgres_stops_and_nothing_is_lost(tmp_path):
    with small_disk() as disk, cluster() as server:
        server.create(f"--waldir={disk / 'wal'}", "--wal-segsize=1")
        server.configure(wal_recycle="off")
        server.start()
        await Bus(server.url).migrate()
        async with staged(server.url, tmp_path) as scene:
            workers = [await scene.worker() for _ in range(2)]

            async with traffic(scene, server.url):
                fill(disk)
                await until(lambda: "PANIC" in server.log(), 120)
                assert FULL in server.log()
                # Postgres may or may not get through its own recovery, so the operator restarts it.
                await asyncio.to_thread(server.crash)
                (disk / "ballast").unlink()
                await asyncio.to_thread(server.start)
                await scene.connect()

            assert [worker.returncode for worker in workers] == [None, None]
