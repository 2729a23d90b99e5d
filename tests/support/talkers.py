"""Scripted participants, and what tests read back from conversations."""

from postbus.agents.chat import Participant


def talker(name, *lines, **attributes):
    """Says `lines` in turn, and then "NAME n". A line may be an error to raise, or a function of history and ctx.

    The class records each turn's history in `turns`, and what it observed in `observed`.
    """
    script, turns, observed = list(lines), [], []

    class Talker(Participant):
        async def reply(self, history, ctx):
            turns.append(list(history))
            line = script.pop(0) if script else f"{name} {len(turns)}"
            if isinstance(line, Exception):
                raise line
            return await line(history, ctx) if callable(line) else line

        async def observe(self, message, ctx):
            observed.append(message)

    Talker.turns, Talker.observed = turns, observed
    return Talker.named(name, **attributes)


def texts(messages):
    return [message.text for message in messages]


def speakers(messages):
    return [message.speaker for message in messages]


async def transcript(sql, task_id):
    query = "SELECT speaker, text FROM postbus.transcripts WHERE task_id = $1 ORDER BY conversation, position"
    return await sql.rows(query, task_id)
