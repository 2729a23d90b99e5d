-- Opening tasks, and giving them their outcomes.

-- A message from outside opens the task that it names, if need be. A handler's opens one only through ctx.start.
CREATE FUNCTION postbus._opens_task(id text, task_id text, sender text) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT task_id IS NOT NULL AND (sender IS NULL OR id = 'postbus.start:' || task_id) $$;

-- Whether this transaction wrote a row that it can see, and that was written lately, given the row's xmin. That may be
-- the id of a savepoint, and lacks the epoch.
CREATE FUNCTION postbus._is_own_write(p_xmin xid) RETURNS boolean LANGUAGE sql STRICT AS $$
    SELECT pg_xact_status((own + ((p_xmin::text::bigint - own) << 32 >> 32))::text::xid8) = 'in progress'
    FROM CAST(pg_current_xact_id()::text AS bigint) own
$$;

-- Gives a task that another message opened the deadline, budget and parent of its start. It runs as its owner, since a
-- publisher may update no task, and so acts only on a start that this transaction has stored.
CREATE FUNCTION postbus._start_late(p_task_id text, s jsonb) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_at timestamptz;
    v_ancestors text[];
    t postbus._tasks;
BEGIN
    SELECT published_at INTO v_at FROM postbus.outbox WHERE message_id = 'postbus.start:' || p_task_id
        AND CASE WHEN published_at >= transaction_timestamp() + postbus._skipped() THEN postbus._is_own_write(xmin) END;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    v_ancestors := postbus._ancestors_under(s ->> 'parent');
    UPDATE postbus._tasks SET
        deadline = coalesce((s ->> 'deadline_at')::timestamptz,
            v_at + make_interval(secs => (s ->> 'deadline')::float8)),
        max_messages = coalesce((s ->> 'messages')::bigint, max_messages),
        max_tokens = coalesce((s ->> 'tokens')::bigint, max_tokens),
        max_cost = coalesce((s ->> 'cost')::numeric, max_cost),
        spent_messages = postbus._count_messages(task_id), parent_id = s ->> 'parent', ancestors = v_ancestors
    WHERE task_id = p_task_id RETURNING * INTO t;
    IF p_task_id = ANY (v_ancestors) THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = format(
            'The task id %L is that of this task or an ancestor, so it cannot be a child. Nothing was published. '
            'Pass another task_id, or none.', p_task_id);
    ELSIF v_ancestors IS NOT NULL THEN
        UPDATE postbus._tasks SET ancestors = v_ancestors || ancestors
        WHERE task_id = ANY (array(SELECT task_id FROM postbus._subtree(p_task_id))) AND task_id <> p_task_id;
        UPDATE postbus._tasks SET spent_tokens = spent_tokens + t.spent_tokens, spent_cost = spent_cost + t.spent_cost,
            unpriced_model = coalesce(unpriced_model, t.unpriced_model)
        WHERE task_id = ANY (v_ancestors) AND (t.spent_tokens > 0 OR t.spent_cost > 0);
    END IF;
    PERFORM postbus._apply_pause(task_id) FROM postbus._tasks l
    WHERE task_id = ANY (v_ancestors || p_task_id) AND (postbus._pauses(l) OR paused_at IS NOT NULL);
END $$;

-- Creates the tasks that these newly stored messages open. Of two for one task, one with settings counts.
CREATE FUNCTION postbus._open_tasks(p_messages postbus._outgoing[], p_now timestamptz) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_opened text[];
    v_conflict text;
BEGIN
    WITH opened AS (
        INSERT INTO postbus._tasks (
            task_id, key, created_at, deadline, max_messages, max_tokens, max_cost, idle_outcome, parent_id, ancestors,
            tenant)
        SELECT m.task_id, m.key, p_now,
            coalesce((s ->> 'deadline_at')::timestamptz, p_now + make_interval(secs => (s ->> 'deadline')::float8)),
            (s ->> 'messages')::bigint, (s ->> 'tokens')::bigint, (s ->> 'cost')::numeric, s ->> 'idle_outcome',
            s ->> 'parent', postbus._ancestors_under(s ->> 'parent'),
            postbus._tenant_of(m.tenant, m.message_id, m.task_id, m.caused_by)
        FROM unnest(p_messages) WITH ORDINALITY m, CAST(m.settings AS jsonb) s
        WHERE postbus._opens_task(m.message_id, m.task_id, m.sender)
            AND m.task_id = (SELECT o.task_id FROM postbus.outbox o WHERE o.message_id = m.message_id)
        ORDER BY m.task_id, nullif(s - 'untyped' - 'checked' - 'origin', '{}') IS NULL, m.ordinality
        ON CONFLICT DO NOTHING RETURNING task_id
    )
    SELECT array(SELECT task_id FROM opened) INTO v_opened;
    IF cardinality(v_opened) < cardinality(p_messages) THEN
        v_conflict := postbus._foreign_task(p_messages);
        IF v_conflict IS NOT NULL THEN
            RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = v_conflict;
        END IF;
        PERFORM postbus._start_late(m.task_id, s) FROM unnest(p_messages) m, CAST(m.settings AS jsonb) s
        WHERE m.message_id = 'postbus.start:' || m.task_id AND s ?| '{deadline,deadline_at,messages,tokens,cost,parent}'
            AND m.task_id NOT IN (SELECT unnest(v_opened))
            AND p_now = (SELECT o.published_at FROM postbus.outbox o WHERE o.message_id = m.message_id);
    END IF;
END $$;

-- Completes or fails a task. The first outcome wins; returns whether this was it. A failure reaches the task's
-- children. With something to undo it halts the task too, or a handler might go on to ship what is being refunded.
CREATE FUNCTION postbus._set_outcome(p_task_id text, p_outcome text, p_result text, p_error text) RETURNS boolean
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_parent_id text;
BEGIN
    UPDATE postbus._tasks SET outcome = p_outcome, result = p_result, error = p_error, finished_at = postbus._clock()
    WHERE task_id = p_task_id AND outcome IS NULL RETURNING parent_id INTO v_parent_id;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF p_outcome = 'failed' THEN
        IF EXISTS (SELECT FROM postbus._undos WHERE task_id = p_task_id) THEN
            PERFORM postbus._halt_tasks(ARRAY[p_task_id], 'failed', p_task_id);
        ELSIF EXISTS (SELECT FROM postbus._tasks WHERE parent_id = p_task_id) THEN
            UPDATE postbus._tasks SET ending = 'halting', halted_by = task_id WHERE task_id = p_task_id;
        END IF;
    END IF;
    -- For the joins that wait for it, and for a parent that may now be stalled.
    IF v_parent_id IS NOT NULL OR EXISTS (SELECT FROM postbus._awaited WHERE task_id = p_task_id) THEN
        INSERT INTO postbus._stall_checks (task_id) SELECT unnest(array_remove(ARRAY[p_task_id, v_parent_id], NULL));
        PERFORM pg_notify('postbus_answers', '');
    END IF;
    RETURN true;
END $$;

-- Lets the messages that commit with a failure outlast the halt that it caused.
CREATE FUNCTION postbus._spare_messages(p_task_id text, p_message_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT halt FROM postbus._tasks WHERE task_id = p_task_id) = 'failed' THEN
        UPDATE postbus.outbox SET after_end = true WHERE message_id = ANY (p_message_ids) AND task_id || '' = p_task_id;
        UPDATE postbus._deliveries SET after_end = true
        WHERE task_id = p_task_id AND message_id || '' = ANY (p_message_ids);
    END IF;
END $$;

-- What one finished handler does to its task.
CREATE TYPE postbus._task_effect AS (
    task_id text, outcome text, result text, messages integer,
    dead_end boolean,                       -- it published nothing in the task, or only with a delay, or was an undo
    message_ids text[]                      -- what it published, if it failed the task
);

-- Applies what finished handlers did to their tasks. Returns those that are now paused by their budget.
CREATE FUNCTION postbus._apply_effects(p_effects postbus._task_effect[], p_spent postbus._usage[]) RETURNS text[]
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    e record;
    one postbus._task_effect := p_effects[1];
BEGIN
    IF cardinality(p_effects) = 1 AND one.outcome IS NULL AND NOT one.dead_end THEN     -- a plain hop
        RETURN postbus._charge(ARRAY[one.task_id], ARRAY[one.messages], p_spent);
    END IF;
    FOR e IN SELECT * FROM unnest(p_effects) WITH ORDINALITY WHERE outcome IS NOT NULL ORDER BY task_id, ordinality
    LOOP
        IF e.outcome ^@ 'idle:' THEN
            PERFORM postbus._propose_outcome(e.task_id, split_part(e.outcome, ':', 2), e.result);
        ELSE
            PERFORM postbus._set_outcome(e.task_id, e.outcome,
                CASE e.outcome WHEN 'completed' THEN e.result END, CASE e.outcome WHEN 'failed' THEN e.result END);
        END IF;
        IF cardinality(e.message_ids) > 0 THEN
            PERFORM postbus._spare_messages(e.task_id, e.message_ids);
        END IF;
    END LOOP;
    -- Two last handlers may commit at once and each see the other outstanding, so the sweeper decides.
    INSERT INTO postbus._stall_checks (task_id)
    SELECT task_id FROM unnest(p_effects) effect
    GROUP BY task_id HAVING CASE WHEN bool_or(outcome IN ('completed', 'failed'))
        THEN EXISTS (
                SELECT FROM postbus._deliveries d WHERE d.task_id = effect.task_id AND type = 'postbus.Idle' OFFSET 0)
            OR (SELECT ending FROM postbus._tasks t WHERE t.task_id = effect.task_id) IS NOT NULL
        ELSE bool_or(dead_end) END;
    RETURN (SELECT postbus._charge(array_agg(task_id), array_agg(messages), p_spent) FROM unnest(p_effects));
END $$;

-- One of the bus's own messages. It carries on the trace of its cause, or else of its task.
CREATE FUNCTION postbus._event(
    p_type text, p_payload json, p_task_id text, p_key text, p_caused_by text, p_depth integer, p_after_end boolean
) RETURNS postbus._outgoing LANGUAGE sql AS $$
    SELECT gen_random_uuid()::text, p_task_id, p_type, p_key, p_type, p_payload::text, NULL, NULL::float8,
        0::smallint, 'postbus', NULL, p_caused_by, p_depth, p_after_end, false, NULL,
        (SELECT trace FROM postbus.outbox WHERE message_id = coalesce(p_caused_by, 'postbus.start:' || p_task_id)),
        NULL, NULL
$$;
