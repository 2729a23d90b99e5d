"""Runs one workload on one peer, and prints a line of JSON with the result, settings and versions."""

import argparse
import asyncio
import json
from contextlib import AsyncExitStack
from importlib.metadata import version
from pathlib import Path

import asyncpg
import uvloop
from scratch import empty_database

from peers.base import Config, load
from peers.workloads import WORKLOADS, Figures, Run

PEERS = sorted(path.stem.removeprefix("peer_") for path in Path(__file__).parent.glob("peer_*.py"))
RUN_CAP = 55


async def measure(server: str, name: str, workload: str, config: Config, scale: float) -> Figures:
    async with empty_database(server) as dsn, AsyncExitStack() as stack:
        peer = load(name)(dsn, config)
        await peer.install()
        await peer.open()
        stack.push_async_callback(peer.close)
        db = await asyncpg.connect(dsn)
        stack.push_async_callback(db.close)
        figures: Figures = await asyncio.wait_for(getattr(Run(name, peer, db, stack, scale), workload)(), RUN_CAP)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dsn", help="a server on which this user may create databases")
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--set", type=json.loads, default={}, metavar="JSON", help="settings to replace")
    parser.add_argument("--quick", action="store_true", help="a fiftieth of the work")
    options = parser.parse_args()

    peer = load(options.peer)
    defaults = {"defaults": True} if options.workload == "recovery" else {}
    config = {**peer.settings, **peer.overrides.get(options.workload, {}), **defaults, **options.set}
    figures = uvloop.run(measure(options.dsn, options.peer, options.workload, config, 0.02 if options.quick else 1))
    versions = {package: version(package) for package in peer.packages}
    line = {"peer": options.peer, "workload": options.workload, **figures, "settings": config, "versions": versions}
    print(json.dumps(line))


if __name__ == "__main__":
    main()
