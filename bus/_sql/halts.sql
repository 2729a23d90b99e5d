-- Halting: a cancel, a deadline, or a failure that has something to undo. A halted task's `ending` goes through
--   halting   its children are halted in turn, and its deliveries are withdrawn or told to stop
--   stopping  handlers that had begun run their clean-up
--   undoing   its children finish their endings, and then its own undo messages go out: see undo.sql
-- Only deliveries marked `after_end` run on. A task that fails with nothing to undo halts its children alone.

-- Whether the task's halt bars such a delivery from committing.
CREATE FUNCTION postbus._is_halted(t postbus._tasks, p_after_end boolean) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT t.halt IS NOT NULL AND (t.halts_all OR NOT p_after_end) $$;

-- As _is_halted, with a row for yes.
CREATE FUNCTION postbus._halted(p_task_id text, p_after_end boolean) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._tasks t WHERE task_id = p_task_id AND postbus._is_halted(t, p_after_end) OFFSET 0
$$;

-- Halts those of the tasks that are not halted yet, and ends those that have no outcome. p_by is the task that was
-- cancelled, timed out or failed: one of them, or their ancestor.
CREATE FUNCTION postbus._halt_tasks(p_task_ids text[], p_halt text, p_by text) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    cause postbus._tasks;
    v_own_error text;
    v_error text;
    v record;
BEGIN
    SELECT * INTO cause FROM postbus._tasks WHERE task_id = p_by;
    IF p_halt = 'timed_out' THEN
        v_own_error := format('The deadline passed at %s.', date_trunc('second', cause.deadline));
        v_error := format('The deadline of its ancestor %L passed at %s.', p_by, date_trunc('second', cause.deadline));
    ELSE
        v_error := format('Its ancestor %L %s.', p_by,
            CASE cause.outcome WHEN 'failed' THEN 'failed' ELSE 'was cancelled' END);
    END IF;
    WITH halted AS (
        UPDATE postbus._tasks SET halt = p_halt, halted_by = p_by, ending = 'halting', paused_by_hand = false,
            loop_found = NULL,
            forgiven_messages = spent_messages, forgiven_tokens = spent_tokens, forgiven_cost = spent_cost,
            outcome = coalesce(outcome, p_halt), finished_at = coalesce(finished_at, v_now),
            error = CASE WHEN outcome IS NOT NULL THEN error WHEN task_id = p_by THEN v_own_error ELSE v_error END
        WHERE task_id = ANY (p_task_ids) AND halt IS NULL RETURNING task_id, key, parent_id, paused_at, finished_at
    ), checks AS (
        INSERT INTO postbus._stall_checks (task_id)
        SELECT DISTINCT id FROM halted, unnest(ARRAY[task_id, parent_id]) id
        WHERE finished_at = v_now AND id IS NOT NULL
    )
    SELECT array_agg(task_id) FILTER (WHERE paused_at IS NOT NULL) AS paused,
        array_agg(postbus._event('TaskTimedOut', json_build_object('task_id', task_id, 'deadline', cause.deadline),
            task_id, key, NULL, 0, true)) FILTER (WHERE p_halt = 'timed_out' AND finished_at = v_now) AS events
    INTO v FROM halted;
    PERFORM postbus._apply_pause(id) FROM unnest(v.paused) id;
    IF v.events IS NOT NULL THEN
        PERFORM postbus._relay_batch(v.events, true);
    END IF;
END $$;

-- Halts children of a task that was halted or has failed.
CREATE FUNCTION postbus._halt_children(parent postbus._tasks, p_task_ids text[]) RETURNS void LANGUAGE sql AS $$
    SELECT postbus._halt_tasks(p_task_ids, CASE parent.halt WHEN 'timed_out' THEN 'timed_out' ELSE 'cancelled' END,
        coalesce(parent.halted_by, parent.task_id))
$$;

-- The tasks in a halted task's subtree in which a cancel of it stops what runs after the end. That never includes an
-- undo or TaskCancelled. Except after a time-out it takes a pause by hand or for a loop, which the halt had lifted, so
-- that a request that is merely repeated stops nothing.
CREATE FUNCTION postbus._left_to_cancel(t postbus._tasks) RETURNS text[] LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_is_paused boolean := t.paused_by_hand OR t.loop_found IS NOT NULL;
BEGIN
    IF t.halt <> 'timed_out' AND NOT v_is_paused THEN
        RETURN '{}';
    END IF;
    RETURN array(SELECT task_id FROM postbus._tasks h
        WHERE task_id = ANY (array(SELECT task_id FROM postbus._subtree(t.task_id)))
            AND halt IS NOT NULL AND NOT halts_all
            AND (v_is_paused AND ending IS NULL
                OR halt = 'timed_out' AND (SELECT true FROM postbus._undos WHERE task_id = h.task_id LIMIT 1) IS NULL)
            AND (SELECT bool_or(after_end AND state <> 'dead') AND NOT bool_or(type = 'TaskCancelled' AND after_end)
                FROM postbus._deliveries WHERE task_id = h.task_id));
END $$;

-- Cancels a task, or what is outstanding of one that has ended. Returns whether there was anything to stop.
CREATE FUNCTION postbus._cancel(p_task_id text) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    t postbus._tasks;
BEGIN
    SELECT * INTO t FROM postbus._tasks WHERE task_id = p_task_id FOR NO KEY UPDATE;
    IF t.halt IS NULL THEN
        IF NOT FOUND OR t.outcome IS NOT NULL AND NOT postbus._has_outstanding(p_task_id) THEN
            RETURN false;
        END IF;
        PERFORM postbus._halt_tasks(ARRAY[p_task_id], 'cancelled', p_task_id);
        RETURN true;
    END IF;
    UPDATE postbus._tasks SET halts_all = true, ending = 'halting'
    WHERE task_id = ANY (postbus._left_to_cancel(t)) AND halt IS NOT NULL;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE postbus._tasks SET paused_by_hand = false, loop_found = NULL WHERE task_id = p_task_id;
    PERFORM postbus._apply_pause(p_task_id);
    RETURN true;
END $$;

-- Stops deliveries of halted tasks. A handler that is running in Python or has stored steps is marked as `stopping`,
-- and gets to clean up; a dead letter only if its code may. The others are withdrawn, as are those of a framework's
-- team, which takes any type, has no mailbox and retraces no clean-up. Pass at most a few thousand, as to
-- _withdraw_deliveries.
CREATE FUNCTION postbus._stop_deliveries(p_ids bigint[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v record;
    gone record;
BEGIN
    PERFORM postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY (p_ids)));
    -- This waits for a flush that is under way, and a later one sees the halt.
    PERFORM FROM postbus._deliveries WHERE id = ANY (p_ids) ORDER BY id FOR UPDATE;
    WITH marked AS (
        UPDATE postbus._deliveries d SET stopping = true, run_at = least(run_at, v_now),
            state = CASE WHEN state IN ('waiting', 'paused', 'dead') THEN 'ready' ELSE state END,
            attempts = CASE state WHEN 'dead' THEN 0 ELSE attempts END,
            crashes = CASE state WHEN 'dead' THEN 0 ELSE crashes END
        WHERE id = ANY (p_ids) AND CASE state
            WHEN 'dead' THEN has_clean_up AND (SELECT true FROM postbus._steps WHERE delivery_id = d.id LIMIT 1)
            WHEN 'running' THEN (SELECT true FROM postbus._workers WHERE name = d.worker)
            ELSE stopping OR runs > 0 AND (SELECT true FROM postbus._steps WHERE delivery_id = d.id LIMIT 1) END
            AND (mailbox IS NOT NULL OR (SELECT '*' = ANY (types) FROM postbus._agents WHERE name = d.agent) IS NOT TRUE)
        RETURNING id, worker
    )
    SELECT array_agg(id) AS ids, array_agg(DISTINCT worker) AS workers INTO v FROM marked;
    FOR gone IN
        SELECT (SELECT halt FROM postbus._tasks WHERE task_id = d.task_id) AS reason, array_agg(id) AS ids
        FROM postbus._deliveries d WHERE id = ANY (array(SELECT unnest(p_ids) EXCEPT SELECT unnest(v.ids))) GROUP BY 1
    LOOP
        PERFORM postbus._withdraw_deliveries(gone.ids, gone.reason);
    END LOOP;
    PERFORM postbus._notify_unclaimed(v.ids);
    PERFORM postbus._request_recheck(v.workers);
END $$;

-- Does one batch of the halting that these tasks caused, or of any if they are null. Returns how many tasks it took.
-- Call it after the halt is committed: from then on claims stop what arrives late, and what was claimed before is
-- visible here.
CREATE FUNCTION postbus._halt_batch(p_causes text[]) RETURNS integer LANGUAGE plpgsql SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_task_ids text[];
    v_ids bigint[];
    v_children text[];
    v_room integer := 2000;
    parent postbus._tasks;
BEGIN
    -- Not a lock on a task's row, which an exchange may wait for while it holds a mailbox. A replay that reopens a task
    -- takes this lock too.
    PERFORM pg_advisory_xact_lock(hashtext('postbus.halting'), 0);
    v_task_ids := array(SELECT task_id FROM postbus._tasks
        WHERE ending = 'halting' AND (p_causes IS NULL OR halted_by = ANY (p_causes)) LIMIT 500);
    -- A time-out leaves the dead letters that hold no mailbox, for a replay.
    v_ids := array(
        SELECT d.id FROM postbus._tasks t, LATERAL (
            SELECT id FROM postbus._deliveries
            WHERE task_id = t.task_id AND postbus._is_halted(t, after_end) AND NOT stopping
                AND (t.halt <> 'timed_out' OR state <> 'dead' OR held) OFFSET 0) d
        WHERE t.task_id = ANY (v_task_ids) AND t.halt IS NOT NULL LIMIT 1000);
    IF cardinality(v_ids) > 0 THEN
        PERFORM postbus._stop_deliveries(v_ids);
    END IF;
    FOR parent IN SELECT * FROM postbus._tasks t WHERE task_id = ANY (v_task_ids)
        AND (SELECT true FROM postbus._tasks c WHERE c.parent_id = t.task_id AND c.halt IS NULL LIMIT 1)
    LOOP
        v_children := array(
            SELECT task_id FROM postbus._tasks WHERE parent_id = parent.task_id AND halt IS NULL LIMIT v_room);
        PERFORM postbus._halt_children(parent, v_children);
        v_room := v_room - cardinality(v_children);
        EXIT WHEN v_room = 0;
    END LOOP;
    IF cardinality(v_ids) = 0 AND v_children IS NULL THEN
        -- A task that was cancelled meanwhile has a new halt, which this batch may not have seen.
        WITH done AS (
            UPDATE postbus._tasks t SET ending = 'stopping' WHERE task_id = ANY (v_task_ids) AND (
                SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND postbus._is_halted(t, after_end)
                    AND NOT stopping AND state || '' <> 'dead' LIMIT 1) IS NULL
            RETURNING task_id
        )
        INSERT INTO postbus._stall_checks (task_id) SELECT task_id FROM done;
    END IF;
    RETURN cardinality(v_task_ids);
END $$;

-- Takes those of the tasks further whose ending waited for their handlers, their children or an undo.
CREATE FUNCTION postbus._go_on_ending(p_task_ids text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
BEGIN
    p_task_ids := array(SELECT task_id FROM postbus._tasks
        WHERE task_id = ANY (p_task_ids) AND ending || '' IN ('stopping', 'undoing')
        ORDER BY task_id FOR NO KEY UPDATE);
    IF cardinality(p_task_ids) = 0 THEN
        RETURN;
    END IF;
    -- What the stopped handlers spent must not hold up the undo.
    WITH stopped AS (
        UPDATE postbus._tasks t SET ending = 'undoing', (forgiven_messages, forgiven_tokens, forgiven_cost) = (
            SELECT spent_messages, spent_tokens, spent_cost WHERE halt IS NOT NULL UNION ALL SELECT 0, 0, 0 LIMIT 1)
        WHERE task_id = ANY (p_task_ids) AND ending || '' = 'stopping' AND (
            SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND stopping AND state || '' <> 'dead'
            LIMIT 1
        ) IS NULL
        RETURNING task_id, key, outcome, halts_all, paused_at, ancestors
    )
    SELECT array_agg(task_id) FILTER (WHERE paused_at IS NOT NULL) AS paused,
        array_agg(postbus._event('TaskCancelled', json_build_object('task_id', task_id), task_id, key, NULL, 0, true))
            FILTER (WHERE outcome = 'cancelled' AND NOT halts_all) AS events,
        array(SELECT DISTINCT unnest(ancestors) FROM stopped) AS ancestors
    INTO v FROM stopped;
    -- They spent from their ancestors' budgets too, whose own handlers may have stopped long before.
    WITH forgiven AS (
        UPDATE postbus._tasks
        SET forgiven_messages = spent_messages, forgiven_tokens = spent_tokens, forgiven_cost = spent_cost
        WHERE task_id = ANY (v.ancestors) AND halt IS NOT NULL AND ending || '' = 'undoing'
            AND (forgiven_messages, forgiven_tokens, forgiven_cost) <> (spent_messages, spent_tokens, spent_cost)
        RETURNING task_id, paused_at
    )
    SELECT v.paused || array_agg(task_id) INTO v.paused FROM forgiven WHERE paused_at IS NOT NULL;
    PERFORM postbus._apply_pause(id) FROM unnest(v.paused) id;
    IF v.events IS NOT NULL THEN
        PERFORM postbus._relay_batch(v.events, true);
    END IF;
    p_task_ids := array(SELECT task_id FROM postbus._tasks t WHERE task_id = ANY (p_task_ids) AND CASE
        WHEN ending <> 'undoing' THEN false
        WHEN (SELECT true FROM postbus._tasks c WHERE c.parent_id = t.task_id AND c.ending IS NOT NULL LIMIT 1)
            THEN false
        WHEN (SELECT true FROM postbus._undos u WHERE u.task_id = t.task_id LIMIT 1) THEN NOT postbus._go_on_undoing(t)
        ELSE true END);
    WITH ended AS (UPDATE postbus._tasks SET ending = NULL WHERE task_id = ANY (p_task_ids) RETURNING parent_id)
    INSERT INTO postbus._stall_checks (task_id) SELECT DISTINCT parent_id FROM ended WHERE parent_id IS NOT NULL;
END $$;

-- For a claim: stops, sets aside or puts off those of the locked deliveries that their task or an ancestor bars.
-- Returns the rest, with those that are to clean up.
CREATE FUNCTION postbus._drop_halted(p_ids bigint[], p_task_ids text[], p_now timestamptz) RETURNS bigint[]
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_barred text[] := array(
        SELECT task_id FROM postbus._tasks t WHERE task_id = ANY (p_task_ids) AND postbus._bars_claims(t, p_now));
    v_lines text[];
    v record;
BEGIN
    IF cardinality(v_barred) = 0 THEN
        RETURN p_ids;
    END IF;
    -- A child that was started as its ancestor ended, or that _halt_batch has yet to come to.
    PERFORM postbus._halt_children(a, ARRAY[t.task_id]) FROM postbus._tasks t, LATERAL (
        SELECT l AS a FROM postbus._tasks l
        WHERE task_id = ANY (t.ancestors) AND (halt IS NOT NULL OR outcome = 'failed')
        ORDER BY cardinality(ancestors) DESC NULLS LAST LIMIT 1 FOR SHARE) nearest   -- a replay may be reopening it
    WHERE t.task_id = ANY (v_barred) AND t.halt IS NULL;
    v_lines := array(SELECT DISTINCT unnest(ancestors || task_id) FROM postbus._tasks WHERE task_id = ANY (v_barred));
    v_lines := array(SELECT task_id FROM postbus._tasks t
        WHERE task_id = ANY (v_lines) AND postbus._bars(t, p_now) ORDER BY task_id FOR SHARE);
    SELECT array_agg(id) FILTER (WHERE bar = 'halted') AS halted,
        array_agg(id) FILTER (WHERE bar = 'overdue') AS overdue,
        array_agg(id) FILTER (WHERE bar = 'paused') AS paused, array_agg(agent) FILTER (WHERE bar = 'paused') AS agents,
        array_agg(tenant) FILTER (WHERE bar = 'paused') AS tenants, array_agg(key) FILTER (WHERE bar = 'paused') AS keys
    INTO v FROM (
        -- Only a row that is locked counts: a pause that began since may end without seeing what is set aside here.
        SELECT id, agent, tenant, key, (
            SELECT min(CASE WHEN l.task_id = d.task_id AND postbus._is_halted(l, d.after_end) THEN 'halted'
                WHEN postbus._is_overdue(l, p_now) THEN 'overdue' WHEN postbus._pauses(l) THEN 'paused' END COLLATE "C")
            FROM postbus._tasks l WHERE l.task_id || '' = ANY (v_lines)
                AND l.task_id = ANY (
                    (SELECT ancestors || task_id FROM postbus._tasks WHERE task_id = d.task_id)::text[])
        ) AS bar
        FROM postbus._deliveries d WHERE id = ANY (p_ids) AND task_id || '' = ANY (v_barred) OFFSET 0) barred;
    IF v.halted IS NOT NULL THEN
        PERFORM postbus._stop_deliveries(v.halted);
    END IF;
    IF v.paused IS NOT NULL THEN
        UPDATE postbus._deliveries SET state = 'paused' WHERE id = ANY (v.paused);
        PERFORM postbus._notify_unclaimed(postbus._wake_heads(v.agents, v.tenants, v.keys));
    END IF;
    IF v.overdue IS NOT NULL THEN           -- the sweeper is about to time it out
        UPDATE postbus._deliveries SET run_at = p_now + interval '100ms' WHERE id = ANY (v.overdue);
    END IF;
    RETURN array(SELECT id FROM unnest(p_ids) given (id) WHERE id <> ALL (coalesce(v.paused || v.overdue, '{}'))
        AND (SELECT true FROM postbus._deliveries d WHERE d.id = given.id));
END $$;
