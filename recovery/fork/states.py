"""The states of a task's own mailboxes as they stood at the cut."""

from collections import defaultdict
from collections.abc import Mapping

from postbus._db.database import Database
from postbus._model.declaration import Declaration
from postbus._model.errors import InvalidInput, PostbusError
from postbus.recovery.fork.cut import Cut


async def states_at(db: Database, cut: Cut, agents: Mapping[str, Declaration]) -> dict[str, tuple[int, str | None]]:
    """By agent, with the number of messages that it had handled. Only the latest state is stored, so one that has
    changed since is derived from its history."""
    original, ordinals, states = cut.original, defaultdict(list), {}
    for delivery in cut.history:
        if delivery.row["ordinal"] and delivery.mailbox in original.mailboxes and delivery.row["key"] == original.id:
            ordinals[delivery.row["agent"]].append(delivery.row["ordinal"])
    for agent, handled in ordinals.items():
        stored, count = original.mailboxes[agent, original.id], len(handled)
        problem = f"Task {original.id!r} was not forked: the state of {agent} has changed since step {cut.step!r} began"
        if not stored["is_own"]:  # and so the fork has no use for it
            continue
        if max(handled) != count:
            raise InvalidInput(f"{problem}, in an order that cannot be taken apart. Name an earlier step, or none.")
        if stored["ordinal"] == count or (stored["updated_at"] and stored["updated_at"] < cut.at):
            states[agent] = count, stored["state"]
        elif agent not in agents:
            raise InvalidInput(
                f"{problem}, and only its code can tell what it was. Call task.fork() on a bus that has {agent}, or "
                "run `postbus fork` with --bus MODULE:BUS."
            )
        else:
            from postbus.recovery.rebuild.instances import earlier_state  # SQLAlchemy is slow to import

            try:
                latest = stored["ordinal"], stored["state"]
                mailbox = agents[agent], stored["tenant"], original.id
                states[agent] = count, await earlier_state(db, dict(agents), *mailbox, count, latest)
            except PostbusError as error:
                raise InvalidInput(f"{problem}, and cannot be derived. {error} Or name an earlier step.") from error
    return states
