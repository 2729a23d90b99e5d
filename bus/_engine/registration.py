"""Stores agents and their subscriptions, which routing goes by."""

import json

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.statements import Statements
from postbus._model.rows import Registration

sql = Statements(__file__)


async def register(db: Database, agents: list[Registration]) -> None:
    """Only adds types and subscriptions, so that old and new code can run together."""
    await db.fetch(sql.register_agents, json.dumps([agent._asdict() for agent in agents]), deadline=LONG_DEADLINE)
