"""The rules of pruning: why an old task or message must stay, and what goes with one that need not.

In the verdicts, $1 is a batch of ids, $2 the cutoff, and $3, $4 and $5 say whether dead letters, timed-out
tasks and unrouted messages may go. A null verdict means that it may go.
"""

# Every table with a task_id column is in one of these two, or a test fails.
TASK_TABLES = (
    "outbox",
    "inbox",
    "_deliveries",
    "_withdrawn",
    "_failures",
    "_steps",
    "_signals",
    "_task_log",
    "_chunks",
    "_usage",
    "_chat_entries",  # and with it _heard
    "_chat_hubs",
    "_task_events",
    "_tasks",
)
SPARED_TABLES = (
    "_wakeups",  # the sweeper empties these
    "_stall_checks",
)


def _any(rows: str) -> str:
    """Unlike EXISTS, it is never turned into one pass over the whole table."""
    return f"(SELECT true FROM {rows} LIMIT 1)"


def _unfinished(task: str) -> str:
    """A task with no outcome has ended only if dead letters are all that is left of it."""
    deliveries = f"postbus._deliveries d WHERE d.task_id = {task}.task_id"
    return f"""({_any(f"{deliveries} AND d.state || '' <> 'dead'")}
        OR {task}.outcome IS NULL AND (postbus._is_paused({task}) OR {_any(deliveries)} IS NULL))"""


def _may_go_on(task_id: str) -> str:
    dead = _any("postbus._deliveries d WHERE d.task_id = o.task_id")
    return f"""(SELECT {_unfinished("o")} OR NOT $3 AND {dead} OR NOT $4 AND o.outcome = 'timed_out'
        FROM postbus._tasks o WHERE o.task_id = {task_id})"""


def _has_mail(row: str, dead_may_go: str = "$3") -> str:
    """What is dead or paused has no index by mailbox, so it costs one pass for a whole batch."""
    mailbox = f"agent = {row}.agent AND key = {row}.key"
    in_line = "mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')"
    return f"""({_any(f"postbus._deliveries WHERE {mailbox} AND held AND state <> 'dead'")}
        OR {_any(f"postbus._deliveries WHERE {mailbox} AND {in_line}")}
        OR ({row}.agent, {row}.key) IN (
            SELECT agent, key FROM postbus._deliveries
            WHERE state = 'paused' OR state = 'dead' AND NOT {dead_may_go}))"""


def _mailbox_in_use(row: str) -> str:
    return f"""((SELECT handled_at >= $2 FROM postbus.inbox
            WHERE agent = {row}.agent AND key = {row}.key AND ordinal IS NOT NULL ORDER BY position DESC LIMIT 1)
        OR {_has_mail(row)})"""


def _is_awaited(said: str, dead_may_go: str = "$3") -> str:
    """It is in the history of a participant with mail. A turn is part of its conversation only once it ends."""
    return _any(f"postbus._chat_histories h WHERE h.said = {said}.id AND {_has_mail('h', dead_may_go)}")


# About an inbox row `i`: its mailbox is that of another task, which may go on, or holds a live conversation.
_IS_LIVE_HISTORY = f"""i.ordinal IS NOT NULL AND (
    i.key IS DISTINCT FROM i.task_id AND {_may_go_on("i.key")}
    OR i.agent = ANY (array(SELECT agent FROM postbus._history_readers)) AND {_mailbox_in_use("i")})"""

# About a row `said`: its conversation went on since the cutoff, or stands at a task that may go on or a turn.
_IS_LIVE_TALK = f"""((SELECT latest.said_at >= $2 OR {_may_go_on("latest.task_id")} FROM (
    SELECT said_at, task_id FROM postbus._chat_entries WHERE conversation = said.conversation ORDER BY position DESC LIMIT 1
) latest) OR {_is_awaited("said")})"""

_PER_TASK_AGENTS = "array(SELECT name FROM postbus._agents WHERE per = 'task')"
_PARENT = """(SELECT (SELECT cause.task_id FROM postbus.outbox cause WHERE cause.message_id = first.caused_by)
    FROM postbus.outbox first WHERE first.message_id = 'postbus.start:' || t.task_id)"""
_OF_TASK = "WHERE task_id = t.task_id"
_OF_MESSAGE = "WHERE message_id = m.message_id"
_IS_UNROUTED = _any(f"postbus._unrouted {_OF_MESSAGE}")
# Mail with no task, or of a subscription that names the instance, can reach the mailbox of a task that has ended.
_OWN_STATE_IN_USE = _any(f"""postbus._states s WHERE s.agent = ANY ({_PER_TASK_AGENTS}) AND s.key = t.task_id
    AND {_mailbox_in_use("s")}""")

TASK_VERDICTS = f"""
SELECT t.task_id AS id, CASE
    WHEN {_unfinished("t")} THEN 'unfinished'
    WHEN t.finished_at >= $2
        OR {_any(f"postbus.outbox {_OF_TASK} AND published_at >= $2")}
        OR {_any(f"postbus.inbox {_OF_TASK} AND handled_at >= $2")}
        OR {_any(f"postbus._failures {_OF_TASK} AND failed_at >= $2")}
        OR {_any(f"postbus._withdrawn {_OF_TASK} AND withdrawn_at >= $2")}
        OR {_any(f"postbus._signals {_OF_TASK} AND sent_at >= $2")} THEN 'recent'
    WHEN NOT $4 AND t.outcome = 'timed_out' THEN 'timed_out'
    WHEN NOT $3 AND {_any(f"postbus._deliveries {_OF_TASK}")} THEN 'dead_letters'
    WHEN NOT $5 AND {_any(f"postbus.outbox m {_OF_TASK} AND {_IS_UNROUTED}")} THEN 'unrouted'
    WHEN {_may_go_on(_PARENT)} OR {_any(f"postbus.inbox i {_OF_TASK} AND {_IS_LIVE_HISTORY}")} OR {_OWN_STATE_IN_USE}
        OR {_any(f"postbus._chat_entries said {_OF_TASK} AND {_IS_LIVE_TALK}")} THEN 'in_use'
    END AS kept
FROM postbus._tasks t WHERE t.task_id = ANY ($1)
"""

# Deliveries have no index by message, which would cost every turn. So a batch takes one pass over them.
MESSAGE_VERDICTS = f"""
WITH live AS MATERIALIZED (
    SELECT id, message_id, state, runs FROM postbus._deliveries WHERE task_id IS NULL
        AND (message_id = ANY ($1) OR runs > 0)
), failed AS MATERIALIZED (
    SELECT id, message_id, {_any("postbus._failures WHERE delivery_id = live.id AND failed_at >= $2")} AS recently
    FROM live WHERE state = 'dead'
), awaited AS MATERIALIZED (
    SELECT unnest(array(SELECT awaits FROM postbus._steps WHERE delivery_id = live.id AND kind = 'ask')) AS message_id
    FROM live WHERE runs > 0 AND (NOT $3 OR id NOT IN (SELECT id FROM failed WHERE recently IS NULL))
)
SELECT m.message_id AS id, CASE
    WHEN m.message_id IN (SELECT message_id FROM live WHERE state <> 'dead') THEN 'unfinished'
    WHEN m.message_id IN (SELECT message_id FROM failed WHERE recently)
        OR {_any(f"postbus.inbox {_OF_MESSAGE} AND handled_at >= $2")}
        OR {_any(f"postbus._withdrawn {_OF_MESSAGE} AND withdrawn_at >= $2")} THEN 'recent'
    WHEN NOT $3 AND m.message_id IN (SELECT message_id FROM failed) THEN 'dead_letters'
    WHEN NOT $5 AND {_IS_UNROUTED} THEN 'unrouted'
    WHEN m.wants_reply AND m.message_id IN (SELECT message_id FROM awaited)
        OR {_any(f"postbus.inbox i {_OF_MESSAGE} AND {_IS_LIVE_HISTORY}")}
        OR {_any(f"postbus._chat_entries said {_OF_MESSAGE} AND task_id IS NULL AND {_IS_LIVE_TALK}")} THEN 'in_use'
    END AS kept
FROM postbus.outbox m WHERE m.message_id = ANY ($1) AND m.task_id IS NULL AND m.published_at < $2
"""

# As hub_topic in agents/chat has it. A hub whose program died still has its members' subscriptions.
_HUB_TOPIC = "'postbus.hub:' || left(encode(sha256(convert_to(key, 'UTF8')), 'hex'), 16) || '/' || name"
_SERVES_OTHERS = _any("""postbus.inbox
    WHERE agent = s.agent AND key = s.key AND ordinal IS NOT NULL AND (task_id = ANY ($1)) IS NOT TRUE""")
# A run-time subscription that names the instance means that someone still counts on its state.
# A key is the task's id by default, so each task leaves a row for each per-key agent. Only an empty one may go.
FORGET_TASKS = f"""
WITH unrouted AS (
    DELETE FROM postbus._unrouted WHERE message_id = ANY (array(
        SELECT message_id FROM postbus.outbox WHERE task_id = ANY ($1)))
), hub_topics AS (
    SELECT {_HUB_TOPIC} AS topic FROM postbus._chat_hubs WHERE task_id = ANY ($1)
), hub_subscriptions AS (
    DELETE FROM postbus._subscribers WHERE topic = ANY (array(SELECT topic FROM hub_topics))
), states AS (
    DELETE FROM postbus._states s
    WHERE agent = ANY (array(SELECT name FROM postbus._agents WHERE per IS NOT NULL)) AND key = ANY ($1)
        AND (agent = ANY ({_PER_TASK_AGENTS}) OR coalesce(state, '{{}}') = '{{}}' AND {_SERVES_OTHERS} IS NULL)
        AND (agent, key) NOT IN (SELECT agent, key FROM postbus._subscribers
            WHERE key IS NOT NULL AND topic NOT IN (SELECT topic FROM hub_topics))
), {", ".join(f"gone_{t} AS (DELETE FROM postbus.{t} WHERE task_id = ANY ($1) RETURNING 1)" for t in TASK_TABLES)}
SELECT count(*) FROM gone_outbox
"""

# A corrected payload gives one delivery two messages. Failures go with their own, and steps with the last.
FORGET_MESSAGES = """
WITH handled AS (
    DELETE FROM postbus.inbox WHERE message_id = ANY ($1) RETURNING delivery_id
), withdrawn AS (
    DELETE FROM postbus._withdrawn WHERE message_id = ANY ($1) RETURNING delivery_id, reason
), dead AS (
    DELETE FROM postbus._deliveries WHERE message_id = ANY ($1) AND state = 'dead' RETURNING id
), ended AS (
    SELECT delivery_id, true AS is_last FROM handled UNION ALL SELECT id, true FROM dead
    UNION ALL SELECT delivery_id, NOT starts_with(reason, 'replaced by ') FROM withdrawn
), steps AS (
    DELETE FROM postbus._steps WHERE delivery_id = ANY (array(SELECT delivery_id FROM ended WHERE is_last))
), failures AS (
    DELETE FROM postbus._failures
    WHERE delivery_id = ANY (array(SELECT delivery_id FROM ended)) AND message_id = ANY ($1)
), unrouted AS (
    DELETE FROM postbus._unrouted WHERE message_id = ANY ($1)
), said AS (
    DELETE FROM postbus._chat_entries WHERE message_id = ANY ($1) AND task_id IS NULL
), messages AS (
    DELETE FROM postbus.outbox WHERE message_id = ANY ($1) RETURNING 1
)
SELECT count(*) FROM messages
"""

# A batch of the rows that belong to neither a task nor a message. Here $1 is the cutoff. No row: none was left.
FORGET_LOOSE_ROWS = f"""
WITH usage AS (
    DELETE FROM postbus._usage WHERE id = ANY (array(
        SELECT id FROM postbus._usage WHERE task_id IS NULL AND at < $1 ORDER BY at LIMIT 2000 FOR UPDATE SKIP LOCKED))
    RETURNING 1
), said AS (
    DELETE FROM postbus._chat_entries WHERE id = ANY (array(
        SELECT id FROM postbus._chat_entries s WHERE task_id IS NULL AND message_id IS NULL AND said_at < $1
            AND (SELECT said_at < $1 AND task_id IS NULL FROM postbus._chat_entries
                WHERE conversation = s.conversation ORDER BY position DESC LIMIT 1)
            AND {_is_awaited("s", "false")} IS NULL
        LIMIT 2000 FOR UPDATE SKIP LOCKED))
    RETURNING 1
)
SELECT true WHERE EXISTS (SELECT FROM usage) OR EXISTS (SELECT FROM said)
"""
