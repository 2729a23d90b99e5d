"""What a replay has to say: why it ran nothing, and what still stands in the way of what it ran."""

from postbus._db.dsn import Connection
from postbus.recovery._wording import command, settle_commands
from postbus.recovery.replay.selection import WAIT_TIMED_OUT, Selection

_STATUSES = "SELECT task_id, status FROM postbus.tasks WHERE task_id = ANY ($1) ORDER BY task_id"
_UNKNOWN_STEPS = """
SELECT d.message_id, s.name, d.agent, d.key FROM postbus._deliveries d JOIN postbus._steps s ON s.delivery_id = d.id
WHERE d.id = ANY ($1) AND s.status = 'started' ORDER BY s.position
"""
_TIMED_OUT_WAITS = f"""
SELECT DISTINCT ON (d.id) d.message_id, d.agent, s.name
FROM postbus._deliveries d JOIN postbus._steps s ON s.delivery_id = d.id
WHERE d.id = ANY ($1) AND s.status = 'timed_out' AND {WAIT_TIMED_OUT}
ORDER BY d.id, s.position DESC
"""
_DEAD_CALLEES = """
SELECT s.agent, callee.agent, callee.message_id, callee.task_id
FROM postbus._steps s JOIN postbus._deliveries callee ON callee.message_id = s.awaits AND callee.state = 'dead'
WHERE s.delivery_id = ANY ($1) AND s.kind = 'ask' AND s.status IN ('failed', 'waiting') ORDER BY s.position
"""
_DEAD_CALLERS = """
SELECT DISTINCT caller.agent, caller.message_id
FROM postbus._deliveries caller JOIN postbus._steps s ON s.delivery_id = caller.id
WHERE caller.state = 'dead' AND s.kind = 'ask'
    AND s.awaits IN (SELECT message_id FROM postbus._deliveries WHERE id = ANY ($1) AND wants_reply)
"""
_PAUSED = """
SELECT task_id FROM postbus._tasks t
WHERE task_id IN (SELECT task_id FROM postbus._deliveries WHERE id = ANY ($1)) AND postbus._is_paused(t)
"""
_UNHOSTED = """
SELECT DISTINCT agent FROM (SELECT DISTINCT agent, type FROM postbus._deliveries WHERE id = ANY ($1)) d
WHERE NOT EXISTS (SELECT FROM postbus._live_workers w WHERE w.handles -> d.agent ? d.type)
"""


async def nothing_to_run(connection: Connection, selection: Selection, idle_task_ids: list[str]) -> list[str]:
    matching = " that matches the filters" if selection.is_filtered else ""
    if selection.message_id is not None:
        return [f"Message {selection.message_id!r} has no dead letter{matching}."]
    if not selection.task_ids:
        return [f"There is no dead letter{matching} that can run."]
    notes = []
    for task_id, status in await connection.fetch(_STATUSES, idle_task_ids):
        if status == "cancelled":
            notes.append(f"Task {task_id!r} was cancelled, which is final.")
        else:
            notes.append(f"Task {task_id!r} has no dead letter{matching}, and stays {status}.")
    return notes


async def obstacles(connection: Connection, ids: list[int]) -> list[str]:
    if not ids:
        return []
    notes = []
    for message_id, step, agent, key in await connection.fetch(_UNKNOWN_STEPS, ids):
        done, not_done = settle_commands(message_id, step, agent, key)
        notes.append(
            f"The outcome of {agent}'s step {step!r} is unknown, so it fails again unless the step has a check=. "
            f"Find out whether it took effect, then run one of:\n  {done}\n  {not_done}"
        )
    for message_id, agent, step in await connection.fetch(_TIMED_OUT_WAITS, ids):
        notes.append(
            f"{agent}'s wait {step!r} timed out, and that outcome is reused. If it fails again, wait afresh with: "
            + command("replay", message=message_id, agent=agent, from_step=step)
        )
    for caller, callee, request, task_id in await connection.fetch(_DEAD_CALLEES, ids):
        both = command("replay", task_id) if task_id else command("replay", failed=True)
        notes.append(
            f"{caller} asked {callee}, whose dead letter {request!r} is left out, so the same ask fails again. "
            f"To replay both: {both}"
        )
    for caller, message_id in await connection.fetch(_DEAD_CALLERS, ids):
        notes.append(
            f"{caller} asked for this and stays a dead letter. For it to get the reply: "
            + command("replay", message=message_id, agent=caller)
        )
    for (task_id,) in await connection.fetch(_PAUSED, ids):
        notes.append(f"Task {task_id!r} is paused, so nothing runs yet. See: {command('explain', task_id)}")
    if agents := [agent for (agent,) in await connection.fetch(_UNHOSTED, ids)]:
        names = ", ".join(agents)
        notes.append(f"No running worker takes this for {names}. Start one, as in: postbus worker MODULE:BUS")
    return notes
