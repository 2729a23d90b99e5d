-- Pruning: its locks and tables, and the rules by which recovery/prune/queries.sql judges what must stay.

-- A publisher that adds to an existing task holds no row of it. This lock, shared and so no bar to any worker, is
-- how prune learns of one whose transaction is still open. The buckets bound the locks of a large transaction.
CREATE FUNCTION postbus._prune_bucket(p_task_id text) RETURNS integer LANGUAGE sql IMMUTABLE
AS $$ SELECT hashtext(p_task_id) & 1023 $$;

-- A BEFORE trigger fires even for a row that ON CONFLICT then skips.
CREATE FUNCTION postbus._hold_off_prune() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    IF EXISTS (SELECT FROM postbus._tasks WHERE task_id = NEW.task_id) THEN
        PERFORM pg_advisory_xact_lock_shared(hashtext('postbus.prune'), postbus._prune_bucket(NEW.task_id));
    END IF;
    -- If prune came first, a message opens the task anew, and a signal goes the way of the task's others.
    IF TG_TABLE_NAME = '_signals' THEN
        IF NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = NEW.task_id) THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER hold_off_prune BEFORE INSERT ON postbus._tasks
    FOR EACH ROW EXECUTE FUNCTION postbus._hold_off_prune();
CREATE TRIGGER hold_off_prune BEFORE INSERT ON postbus._signals
    FOR EACH ROW EXECUTE FUNCTION postbus._hold_off_prune();

-- The agents that have called ctx.history. Prune spares the history of their mailboxes that are still in use.
CREATE TABLE postbus._history_readers (agent text COLLATE "C" PRIMARY KEY);

-- The retentions, in seconds, of the workers that have hosted each agent. The longest counts, and with none the
-- agent's work is kept.
CREATE TABLE postbus._retentions (
    agent text COLLATE "C",
    retention float8,
    seen_at timestamptz NOT NULL,           -- when such a worker last joined, or a pass last found one running
    PRIMARY KEY (agent, retention)
);

-- By these rows the sweepers with one setting agree on who applies it next.
CREATE TABLE postbus._prune_progress (
    setting text COLLATE "C" PRIMARY KEY,
    active_at timestamptz NOT NULL,         -- the last batch of a pass
    finished_at timestamptz NOT NULL        -- the end of the last whole pass
);

-- The rules. Each function returns one row if its rule holds, and else none: the planner inlines such a function,
-- but no scalar one that has a subquery. Unlike EXISTS, (SELECT true ... LIMIT 1) never becomes a pass over a whole
-- table. p_prune_dead and p_prune_timed_out say whether dead letters and timed-out tasks may go.

-- A task with no outcome has ended only if dead letters are all that is left of it. One that is ending is unfinished,
-- unless a child or a dead or unrouted undo holds it up: each of those is judged by itself. In this view, null means no.
CREATE VIEW postbus._task_endings AS
SELECT task_id, outcome, finished_at, has_deliveries,
    (SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND state || '' <> 'dead' LIMIT 1)
        OR outcome IS NULL AND (is_paused OR has_deliveries IS NULL)
        OR ending IS NOT NULL AND (ending <> 'undoing' OR coalesce(
            (SELECT false FROM postbus._tasks c WHERE c.parent_id = t.task_id AND c.ending IS NOT NULL LIMIT 1),
            (SELECT false FROM postbus.undos WHERE task_id = t.task_id AND status IN ('dead', 'unrouted') LIMIT 1),
            true)) AS is_unfinished,
    -- A new deadline, for it or for the ancestor whose time-out reached it, has it go on, unless there was an undo.
    CASE WHEN halt = 'timed_out' THEN (
        SELECT top.halt = 'timed_out'
            AND (SELECT true FROM postbus.undos WHERE task_id = top.task_id AND status <> 'stored' LIMIT 1) IS NULL
        FROM postbus._tasks top WHERE top.task_id = coalesce(postbus._ending_ancestor(t.ancestors), t.task_id)) END
        AS may_reopen
FROM (
    SELECT *, postbus._is_paused(t) AS is_paused,
        (SELECT true FROM postbus._deliveries WHERE task_id = t.task_id LIMIT 1) AS has_deliveries
    FROM postbus._tasks t
) t;

-- One of the agents sent the message, or was owed it. One that was withdrawn from no known agent may be anyone's.
CREATE FUNCTION postbus._is_spared(p_message_id text, p_sender text, p_agents text[])
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true WHERE p_sender = ANY (p_agents)
        OR (SELECT true FROM postbus.inbox WHERE message_id = p_message_id AND agent || '' = ANY (p_agents) LIMIT 1)
        OR (SELECT true FROM postbus._withdrawn w WHERE message_id = p_message_id AND (agent || '' = ANY (p_agents)
            OR p_sender IS NULL AND (SELECT true FROM postbus._agents WHERE name = w.agent) IS NULL) LIMIT 1)
$$;

-- The task is unfinished, or a replay could reopen it.
CREATE FUNCTION postbus._may_go_on(p_task_id text, p_prune_dead boolean, p_prune_timed_out boolean)
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._task_endings WHERE task_id = p_task_id
        AND (is_unfinished OR NOT p_prune_dead AND has_deliveries OR NOT p_prune_timed_out AND may_reopen)
$$;

-- The mailbox has a delivery that may yet run. Dead and paused deliveries have no index by mailbox, so they are
-- found in one pass for the whole statement.
CREATE FUNCTION postbus._mailbox_has_work(p_agent text, p_tenant text, p_key text, p_prune_dead boolean)
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true
    WHERE (SELECT true FROM postbus._deliveries
            WHERE agent = p_agent AND tenant = p_tenant AND key = p_key AND held AND state <> 'dead')
        OR (SELECT true FROM postbus._mailbox_queue(p_agent, p_tenant, p_key) LIMIT 1)
        OR (p_agent, p_tenant, p_key) IN (
            SELECT agent, tenant, key FROM postbus._deliveries
            WHERE state = 'paused' OR state = 'dead' AND NOT p_prune_dead)
$$;

-- The mailbox has handled a message since the cutoff, or has work.
CREATE FUNCTION postbus._mailbox_in_use(
    p_agent text, p_tenant text, p_key text, p_cutoff timestamptz, p_prune_dead boolean
) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true WHERE (SELECT handled_at >= p_cutoff FROM postbus.inbox
            WHERE agent = p_agent AND tenant = p_tenant AND key = p_key AND ordinal IS NOT NULL
            ORDER BY position DESC LIMIT 1)
        OR EXISTS (SELECT FROM postbus._mailbox_has_work(p_agent, p_tenant, p_key, p_prune_dead))
$$;

-- What the mailbox handled for p_task_id is still needed: its key is the id of another task, which may go on, or
-- its agent reads ctx.history and the mailbox is in use.
CREATE FUNCTION postbus._history_in_use(
    p_agent text, p_tenant text, p_key text, p_task_id text, p_cutoff timestamptz, p_prune_dead boolean,
    p_prune_timed_out boolean
) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true WHERE p_key IS DISTINCT FROM p_task_id
            AND EXISTS (SELECT FROM postbus._may_go_on(p_key, p_prune_dead, p_prune_timed_out))
        OR p_agent = ANY (array(SELECT agent FROM postbus._history_readers))
            AND EXISTS (SELECT FROM postbus._mailbox_in_use(p_agent, p_tenant, p_key, p_cutoff, p_prune_dead))
$$;
