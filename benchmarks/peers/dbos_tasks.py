"""A whole task in DBOS. Prints tasks a second: python -m peers.dbos_tasks DSN WAY COUNT [SETTINGS_JSON]"""

import asyncio
import json
import sys
from time import monotonic

import uvloop
from dbos import DBOS
from jobs import PARTS, result_of
from report import check
from scratch import empty_database, python, until, value
from timings import start_all

from peers.base import Config
from peers.peer_dbos import Peer

SETTINGS = {**Peer.settings, "result_polling_sec": 0.25}
RESULTS = "SELECT array_agg(workflow_uuid) FROM dbos.workflow_status WHERE name = 'bench'"


class Tasks(Peer):
    def define(self) -> None:
        def solve(number: int) -> int:
            return number

        child, step = DBOS.workflow(name="child")(solve), DBOS.step()(lambda number: number)

        @DBOS.workflow(name="bench")
        def bench(message: dict[str, str]) -> int:
            if message["way"] == "steps":
                return sum(step(number) for number in range(PARTS))
            if message["way"] == "queued":
                handles = [DBOS.enqueue_workflow("bench", child, number) for number in range(PARTS)]
                DBOS.wake_queue("bench")
            else:
                handles = [DBOS.start_workflow(child, number) for number in range(PARTS)]
            return sum(each.get_result(polling_interval_sec=self.config["result_polling_sec"]) for each in handles)


async def measure(server: str, way: str, count: int, config: Config) -> float:
    async with empty_database(server) as dsn:
        peer = Tasks(dsn, config)
        await peer.install()
        await peer.open()
        try:
            async with python("-m", "peers.dbos_tasks", "--worker", dsn, json.dumps(config), stdout=sys.stderr):
                await peer.publish({"way": way})  # done once the worker is up
                await until(dsn, peer.pending_sql, 0)
                began = monotonic()
                await start_all(lambda: peer.publish({"way": way}), count)
                await until(dsn, peer.pending_sql, 0, every=0.02)
                seconds = monotonic() - began
            handles = [await peer.client.retrieve_workflow_async(each) for each in await value(dsn, RESULTS)]
            results = await asyncio.gather(*(handle.get_result() for handle in handles))
            check("Tasks with the right result", results.count(result_of(PARTS)), count + 1)
        finally:
            await peer.close()
    return count / seconds


if __name__ == "__main__":
    if sys.argv[1] == "--worker":
        uvloop.run(Tasks(sys.argv[2], json.loads(sys.argv[3])).work())
    else:
        changed = json.loads(sys.argv[4]) if sys.argv[4:] else {}
        print(uvloop.run(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), SETTINGS | changed)))
