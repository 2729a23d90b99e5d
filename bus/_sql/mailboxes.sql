-- Mailboxes. Whoever starts, parks or removes a mailbox's row holds its advisory lock until commit.
-- Row locks alone let two claimers see different heads, and let a row be parked just as the head ends.
-- Adding a ready row needs no lock: a claimer will look at it.
--
-- Lock order: worker, mailboxes by hash, deliveries, tasks. A claim comes last, and only tries its locks.

-- The key of a mailbox's lock. Two mailboxes may share one, which costs only time.
CREATE FUNCTION postbus._mailbox(agent text, tenant text, key text) RETURNS integer LANGUAGE sql IMMUTABLE
AS $$ SELECT hashtext(tenant || agent || '/' || key) $$;

-- Takes the mailboxes' locks in one order, so that two callers cannot deadlock.
CREATE FUNCTION postbus._lock_mailboxes(p_mailboxes integer[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('postbus.mailbox'), mailbox)
    FROM (SELECT DISTINCT mailbox FROM unnest(p_mailboxes) mailbox WHERE mailbox IS NOT NULL ORDER BY 1) sorted;
END $$;

-- The row that holds the mailbox, else the first of its queue. Undelayed rows are ordered by place alone, so a clock
-- that steps back cannot reorder them; the clock only decides where a delayed row joins.
CREATE FUNCTION postbus._mailbox_head(p_agent text, p_tenant text, p_key text, p_now timestamptz)
RETURNS TABLE (id bigint, state text) LANGUAGE sql STABLE AS $$
    SELECT id, state FROM (
        (SELECT id, state, timestamptz '-infinity' AS due_at, queued_at, place FROM postbus._deliveries
         WHERE agent = p_agent AND tenant = p_tenant AND key = p_key AND held)
        UNION ALL
        (SELECT id, state, due_at, queued_at, place FROM postbus._deliveries
         WHERE agent = p_agent AND tenant = p_tenant AND key = p_key
             AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
         ORDER BY due_at NULLS FIRST, place LIMIT 1)
        UNION ALL
        (SELECT id, state, due_at, queued_at, place FROM postbus._deliveries
         WHERE agent = p_agent AND tenant = p_tenant AND key = p_key
            AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked') AND due_at <= p_now
         ORDER BY due_at NULLS FIRST, place LIMIT 1)
    ) firsts
    WHERE due_at IS NULL OR due_at <= p_now OR state = 'parked'    -- parked: due once, should the clock step back
    ORDER BY coalesce(due_at, queued_at), place LIMIT 1
$$;

-- Whether the row is its mailbox's head. A function, so that a statement pays to start this search only when it needs
-- it.
CREATE FUNCTION postbus._is_head(p_id bigint, p_agent text, p_tenant text, p_key text, p_now timestamptz)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._mailbox_head(p_agent, p_tenant, p_key, p_now) WHERE id = p_id);
END $$;

-- The first two rows of a mailbox's queue. Looking for them costs a third of finding the head, and mostly there are
-- none.
CREATE FUNCTION postbus._mailbox_queue(p_agent text, p_tenant text, p_key text) RETURNS TABLE (id bigint)
LANGUAGE sql STABLE AS $$
    SELECT id FROM postbus._deliveries
    WHERE agent = p_agent AND tenant = p_tenant AND key = p_key
        AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
    ORDER BY due_at NULLS FIRST, place LIMIT 2
$$;

-- Has a row if the mailbox may have one to wake. Its index stays small under a backlog of many keys.
CREATE FUNCTION postbus._parked_in(p_mailbox integer) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._deliveries WHERE mailbox = p_mailbox AND state = 'parked' ORDER BY mailbox LIMIT 1
$$;

-- Makes each mailbox's head ready if it is parked, and returns those heads. A woken row goes behind all that is due for
-- the workers, so a busy key cannot starve the others.
CREATE FUNCTION postbus._wake_heads(p_agents text[], p_tenants text[], p_keys text[]) RETURNS bigint[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_heads bigint[];
BEGIN
    SELECT array_agg(h.id) INTO v_heads
    FROM unnest(p_agents, p_tenants, p_keys) m (agent, tenant, key),
        postbus._mailbox_head(m.agent, m.tenant, m.key, v_now) h
    WHERE h.state = 'parked';
    IF v_heads IS NOT NULL THEN
        UPDATE postbus._deliveries SET state = 'ready', run_at = greatest(v_now, due_at), lined_up_at = v_now
        WHERE id = ANY (v_heads);
    END IF;
    RETURN v_heads;
END $$;

-- Tells the agent's workers of new deliveries. The transaction's id decides which of them look: see
-- _engine/tuning/sharing.py.
CREATE FUNCTION postbus._notify(agent text, deliveries bigint) RETURNS void LANGUAGE sql
AS $$ SELECT pg_notify('postbus', pg_current_xact_id()::text || ' ' || deliveries::text || ' ' || agent) $$;

-- Wakes the workers of those deliveries that are still unclaimed.
CREATE FUNCTION postbus._notify_unclaimed(p_ids bigint[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM postbus._notify(agent, count(*))
    FROM postbus._deliveries WHERE id = ANY (p_ids) AND token IS NULL GROUP BY agent;
END $$;

-- Tells whoever waits, in memory or not, that these requests have an answer of some kind.
CREATE FUNCTION postbus._announce_answers(p_message_ids text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    INSERT INTO postbus._wakeups (task_id, awaits)
    SELECT task_id, message_id FROM postbus.outbox WHERE message_id = ANY (p_message_ids) AND sender IS NOT NULL;
    PERFORM pg_notify('postbus_answers', '');
END $$;
