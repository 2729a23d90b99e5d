-- What adapters ask for through _engine/hosting: tasks that end when idle, recorded steps, and replaced states.

-- Some frameworks have no call that ends a job: it is over once nothing is left to handle. Such a task has an
-- idle_outcome, from its first message's settings or from a handler that finishes with the outcome 'idle:completed' or
-- 'idle:failed'. The latest proposal counts. Repeating one takes no lock.
CREATE FUNCTION postbus._propose_outcome(p_task_id text, p_outcome text, p_result text) RETURNS void LANGUAGE sql AS $$
    UPDATE postbus._tasks SET idle_outcome = p_outcome, idle_result = p_result
    WHERE task_id = p_task_id AND (idle_outcome, idle_result) IS DISTINCT FROM (p_outcome, p_result)
$$;

-- Gives an idle task its idle_outcome, and returns whether it did. The caller holds the task's row.
-- A task whose first message still waits for a subscriber has not begun, and is stalled like any other.
CREATE FUNCTION postbus._end_idle_task(p_task_id text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM postbus._set_outcome(task_id, idle_outcome,
        CASE idle_outcome WHEN 'completed' THEN coalesce(idle_result, 'null') END,
        CASE idle_outcome WHEN 'failed' THEN idle_result END)
    FROM postbus._tasks WHERE task_id = p_task_id AND idle_outcome IS NOT NULL
        AND (NOT EXISTS (SELECT FROM postbus._unrouted WHERE message_id = 'postbus.start:' || p_task_id)
            OR EXISTS (SELECT FROM postbus.inbox WHERE task_id = p_task_id));
    RETURN FOUND;
END $$;

-- A delayed message of the type postbus.Idle comes due once nothing else in its task can run, now or later. The bus's
-- own timers do not count, nor does what one of the task's dead letters holds up. Of several, the earliest comes alone,
-- as its handler may give the task more to do.
CREATE FUNCTION postbus._wake_idle_waiters(p_task_ids text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_ids bigint[];
BEGIN
    WITH woken AS (
        UPDATE postbus._deliveries SET due_at = v_now, run_at = v_now WHERE run_at > v_now AND id = ANY (array(
            SELECT (SELECT i.id FROM postbus._deliveries i
                WHERE task_id = t.task AND type = 'postbus.Idle' AND runs = 0 AND run_at > v_now ORDER BY run_at LIMIT 1)
            FROM (SELECT DISTINCT unnest(p_task_ids)) t (task)
            WHERE (SELECT true FROM postbus._deliveries d WHERE task_id = t.task AND state || '' <> 'dead'
                AND NOT (type ^@ 'postbus.' AND runs = 0 AND run_at > v_now)
                AND (SELECT state = 'dead' AND h.task_id = d.task_id FROM postbus._deliveries h
                    WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND h.held) IS NOT TRUE
                LIMIT 1) IS NULL))
        RETURNING id
    )
    SELECT array_agg(id) INTO v_ids FROM woken;
    IF v_ids IS NOT NULL THEN
        PERFORM postbus._notify_unclaimed(v_ids);
    END IF;
END $$;

-- A write with the status 'recorded' is a finished step that tells of messages which its handler passed around in
-- memory. Its `messages` go to the outbox and are delivered to nobody. Its `awaits` lists rows for the inbox, as JSON:
-- [{message_id, agent, elapsed}]. Both are only for people to read, so after a replay from a step the old rows stay.
-- Stores those rows, and returns the writes with each recorded one made a plain step. The caller holds the deliveries.
CREATE FUNCTION postbus._record_messages(p_steps postbus._step_write[], p_now timestamptz)
RETURNS postbus._step_write[] LANGUAGE plpgsql SET enable_nestloop = on AS $$
DECLARE
    w postbus._step_write;
    v_plain postbus._step_write[];
BEGIN
    FOREACH w IN ARRAY p_steps LOOP
        IF w.status = 'recorded' THEN
            WITH d AS (
                SELECT * FROM postbus._deliveries WHERE id = w.delivery_id AND token = w.token
                    AND NOT EXISTS (SELECT FROM postbus._steps WHERE delivery_id = w.delivery_id AND name = w.name)
            ), published AS (
                -- A request is recorded by the step that answers it, so it dates from that step's start.
                INSERT INTO postbus.outbox (
                    published_at, depth, priority, wants_reply, after_end, message_id, task_id, topic, key, type,
                    sender, sender_key, recipient, caused_by, payload, tenant)
                SELECT p_now - make_interval(secs => CASE WHEN m.wants_reply THEN w.elapsed ELSE 0 END), 0, 0,
                    m.wants_reply IS TRUE, false, m.message_id, d.task_id, m.topic, m.key, m.type,
                    m.sender, d.key, m.recipient, m.caused_by, m.payload, d.tenant
                FROM d, unnest(w.messages) WITH ORDINALITY m ORDER BY m.ordinality
                ON CONFLICT DO NOTHING
            )
            -- The id is negative so that the delivery's steps and failures do not show under these rows.
            INSERT INTO postbus.inbox (
                delivery_id, started_at, handled_at, attempts, message_id, agent, key, task_id, worker, tenant)
            SELECT -d.id, p_now - make_interval(secs => h.elapsed), p_now, 1, h.message_id, h.agent,
                d.key, d.task_id, d.worker, d.tenant
            FROM d, json_to_recordset(w.awaits::json) h (message_id text, agent text, elapsed float8)
            ON CONFLICT DO NOTHING;
            w.status := 'done';
            w.messages := NULL;
            w.awaits := NULL;
        END IF;
        v_plain := v_plain || w;
    END LOOP;
    RETURN v_plain;
END $$;

-- Replaces an agent's states beside live workers. A handler that is running has loaded the old state, so its commit is
-- refused and it runs again. A null p_ordinal keeps each mailbox's count.
CREATE FUNCTION postbus._replace_states(p_agent text, p_tenant text, p_keys text[], p_states text[], p_ordinal bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT postbus._hold_off_erase(p_tenant);
    SELECT postbus._lock_mailboxes(array(SELECT postbus._mailbox(p_agent, p_tenant, key) FROM unnest(p_keys) key));
    UPDATE postbus._deliveries SET stale = true WHERE agent = p_agent AND tenant = p_tenant AND key = ANY (p_keys) AND held;
    INSERT INTO postbus._states AS old (updated_at, ordinal, imported, imported_at, agent, tenant, key, state)
    SELECT postbus._clock(), coalesce(p_ordinal, 0), p_ordinal IS NULL,
        CASE WHEN p_ordinal IS NULL THEN postbus._clock() END, p_agent, p_tenant, * FROM unnest(p_keys, p_states)
    ON CONFLICT (agent, tenant, key) DO UPDATE SET state = excluded.state, updated_at = excluded.updated_at,
        ordinal = coalesce(p_ordinal, old.ordinal), imported = excluded.imported, imported_at = excluded.imported_at;
$$;

-- The deliveries that a halt took away while they were queued or under way: neither dead letters nor still delayed.
CREATE VIEW postbus._stopped_deliveries AS
SELECT w.agent, m.tenant, w.key, w.task_id, w.message_id, w.withdrawn_at, m.type, m.topic, m.position,
    coalesce(m.due_at, m.published_at) AS due_at, (SELECT types FROM postbus._agents WHERE name = w.agent) AS agent_types
FROM postbus._withdrawn w, LATERAL (SELECT * FROM postbus.outbox WHERE message_id = w.message_id OFFSET 0) m
WHERE w.reason IN ('cancelled', 'timed_out', 'failed') AND (m.due_at > w.withdrawn_at) IS NOT TRUE
    AND (SELECT true FROM postbus.outbox WHERE task_id = w.task_id AND type = 'DeliveryFailed'
        AND caused_by = w.message_id AND published_at >= w.started_at LIMIT 1) IS NULL;

-- Has a row if the delivery has that step, and a later revision than 0002 stored it.
CREATE FUNCTION postbus._versioned_step(p_delivery_id bigint, p_name text) RETURNS SETOF boolean LANGUAGE sql STABLE
AS $$ SELECT true FROM postbus._steps WHERE delivery_id = p_delivery_id AND name = p_name AND version IS NOT NULL $$;
