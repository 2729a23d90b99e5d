"""What every adapter provides, and the handler that they share."""

import asyncio
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

Body = dict[str, Any]
Config = Mapping[str, Any]
Record = Callable[[Body], Body | None]


class BasePeer(ABC):
    packages: ClassVar[tuple[str, ...]]  # distributions whose versions are reported
    settings: ClassVar[Config]  # tuned
    overrides: ClassVar[Mapping[str, Config]] = {}  # by workload, settings that replace those
    pending_sql: ClassVar[str]  # counts the messages that are not durably finished
    drain_size: ClassVar[int]
    settle_seconds: ClassVar[float] = 0.5  # the time that a new worker needs to become idle

    def __init__(self, dsn: str, config: Config, record: Record | None = None) -> None:
        self.dsn = dsn
        self.config = config
        self.is_worker = record is not None
        self.record: Record = record or (lambda _: None)  # notes a message, and returns the next hop if any

    def worker_options(self, *names: str) -> dict[str, Any]:
        """The named settings, or none at all when the library's defaults are asked for."""
        return {} if self.config.get("defaults") else {name: self.config[name] for name in names}

    @abstractmethod
    async def install(self) -> None:
        """Creates the peer's schema in an empty database. Called before open()."""

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def publish(self, message: Body) -> None:
        """Returns once the message is committed."""

    @abstractmethod
    async def publish_batch(self, messages: list[Body]) -> None:
        """Commits all the messages in one transaction."""

    @abstractmethod
    async def work(self) -> None:
        """Consumes for ever, passing each message to handle()."""

    async def handle(self, message: Body) -> None:
        reply = self.record(message)
        if "sleep" in message:
            await asyncio.sleep(message["sleep"])
        if reply:
            await self.publish(reply)


def load(name: str) -> type[BasePeer]:
    peer: type[BasePeer] = importlib.import_module(f"peers.peer_{name}").Peer
    return peer
