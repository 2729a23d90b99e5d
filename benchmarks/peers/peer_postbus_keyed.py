"""Postbus with an agent that has state: each key is a mailbox, and each message changes its state."""

from typing import Any

from pydantic import BaseModel

from peers import peer_postbus
from peers.peer_postbus import Work
from postbus import Agent, Context, handler


class Count(BaseModel):
    seen: int = 0


class Peer(peer_postbus.Peer):
    def agent(self) -> type[Agent[Any]]:
        peer = self

        class Bench(Agent[Count]):
            @handler
            async def on_work(self, message: Work, ctx: Context) -> None:
                self.state.seen += 1
                await peer.handle_work(message, ctx)

        return Bench
