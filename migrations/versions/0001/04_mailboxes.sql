-- Mailboxes. Whoever starts, parks or removes a mailbox's row holds its advisory lock until commit.
-- Row locks alone let two claimers see different heads, and let a row be parked just as the head ends.
-- Adding a ready row needs no lock: a claimer will look at it.
--
-- Lock order: worker, mailboxes by hash, deliveries, tasks. A claim comes last, and only tries its locks.

CREATE FUNCTION postbus._lock_mailboxes(p_mailboxes integer[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('postbus.mailbox'), mailbox)
    FROM (SELECT DISTINCT mailbox FROM unnest(p_mailboxes) mailbox WHERE mailbox IS NOT NULL ORDER BY 1) sorted;
END $$;

-- The row that holds the mailbox, else the next in line. Undelayed rows are ordered by id alone, so a
-- clock that steps back cannot reorder them; the clock only decides where a delayed row joins.
CREATE FUNCTION postbus._head(p_agent text, p_key text, p_now timestamptz)
RETURNS TABLE (id bigint, state text) LANGUAGE sql STABLE AS $$
    SELECT id, state FROM (
        (SELECT id, state, timestamptz '-infinity' AS due_at, queued_at FROM postbus._deliveries
         WHERE agent = p_agent AND key = p_key AND held)
        UNION ALL
        (SELECT id, state, due_at, queued_at FROM postbus._deliveries
         WHERE agent = p_agent AND key = p_key AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
         ORDER BY due_at NULLS FIRST, id LIMIT 1)
        UNION ALL
        (SELECT id, state, due_at, queued_at FROM postbus._deliveries
         WHERE agent = p_agent AND key = p_key AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
            AND due_at <= p_now
         ORDER BY due_at NULLS FIRST, id LIMIT 1)
    ) firsts
    WHERE due_at IS NULL OR due_at <= p_now OR state = 'parked'    -- it was due once, should the clock step back
    ORDER BY coalesce(due_at, queued_at), id LIMIT 1
$$;

-- The rows that wait their turn. Looking for one costs a third of finding the head, and mostly there is none.
CREATE FUNCTION postbus._line(p_agent text, p_key text) RETURNS TABLE (id bigint) LANGUAGE sql STABLE AS $$
    SELECT id FROM postbus._deliveries
    WHERE agent = p_agent AND key = p_key AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
    ORDER BY due_at NULLS FIRST, id LIMIT 2
$$;

-- Has a row if the mailbox may have one to wake. Its index stays small under a backlog of many keys.
CREATE FUNCTION postbus._parked(p_mailbox integer) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._deliveries WHERE mailbox = p_mailbox AND state = 'parked' ORDER BY mailbox LIMIT 1
$$;

-- Makes each mailbox's head ready if it is parked, and returns those. It goes to the back of the queue
-- for workers, so a busy key cannot starve the others.
CREATE FUNCTION postbus._wake_heads(p_agents text[], p_keys text[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_heads bigint[];
BEGIN
    SELECT array_agg(h.id) INTO v_heads
    FROM unnest(p_agents, p_keys) m (agent, key), postbus._head(m.agent, m.key, v_now) h WHERE h.state = 'parked';
    IF v_heads IS NOT NULL THEN
        UPDATE postbus._deliveries SET state = 'ready', run_at = greatest(v_now, due_at) WHERE id = ANY (v_heads);
    END IF;
    RETURN v_heads;
END $$;

-- Wakes the workers of those deliveries that are still unclaimed.
CREATE FUNCTION postbus._announce(p_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM postbus._notify(agent, count(*))
    FROM postbus._deliveries WHERE id = ANY (p_ids) AND token IS NULL GROUP BY agent;
END $$;

-- Tells whoever waits, in memory or not, that these requests have an answer of some kind.
CREATE FUNCTION postbus._announce_answers(p_message_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._wakeups (task_id, awaits)
    SELECT task_id, message_id FROM postbus.outbox WHERE message_id = ANY (p_message_ids) AND sender IS NOT NULL;
    PERFORM pg_notify('postbus_answers', '');
END $$;

-- Makes the workers look again at what they hold. They notice at their next heartbeat.
CREATE FUNCTION postbus._recall(p_workers text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE postbus._workers SET recalls = recalls + 1 WHERE name = ANY (p_workers);
END $$;

-- Takes deliveries away, running or not, and frees their mailboxes. Pass at most a few thousand: each
-- mailbox costs a lock, and a default server has room for about 14,000 in all.
CREATE FUNCTION postbus._withdraw(p_ids bigint[], p_reason text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v record;
BEGIN
    PERFORM postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY (p_ids)));
    WITH gone AS (
        DELETE FROM postbus._deliveries WHERE id = ANY (p_ids) RETURNING *
    ), kept AS (
        INSERT INTO postbus._withdrawn (delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason)
        SELECT id, postbus._now(), attempts, message_id, agent, key, task_id, p_reason FROM gone
        ON CONFLICT DO NOTHING
    ), checks AS (
        INSERT INTO postbus._stall_checks (task_id) SELECT DISTINCT task_id FROM gone WHERE task_id IS NOT NULL
    )
    SELECT count(*) AS count, array_agg(DISTINCT worker) AS workers,
        array_agg(agent) FILTER (WHERE mailbox IS NOT NULL) AS agents,
        array_agg(key) FILTER (WHERE mailbox IS NOT NULL) AS keys,
        array_agg(message_id) FILTER (WHERE wants_reply) AS requests
    INTO v FROM gone;
    PERFORM postbus._announce(postbus._wake_heads(v.agents, v.keys));
    PERFORM postbus._recall(v.workers);
    IF v.requests IS NOT NULL THEN
        PERFORM postbus._announce_answers(v.requests);
    END IF;
    RETURN v.count;
END $$;
