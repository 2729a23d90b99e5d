-- The sweeper's chores. Each does one batch in one transaction and returns how many rows it took. Any
-- number of sweepers may run them at once.

-- Which chores have work.
CREATE FUNCTION postbus._due_chores() RETURNS text[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
BEGIN
    PERFORM postbus._check_primary();
    RETURN array_remove(ARRAY[
        (SELECT 'wake_waiters' FROM postbus._wakeups ORDER BY id LIMIT 1),
        (SELECT 'route_unrouted' FROM postbus._unrouted WHERE NOT checked LIMIT 1),
        (SELECT 'fail_unknown_asks' FROM postbus._unrouted WHERE fails_at <= v_now LIMIT 1),
        (SELECT 'time_out_tasks' FROM postbus._tasks WHERE deadline <= v_now AND NOT deadline_is_over LIMIT 1),
        (SELECT 'go_on_halting' FROM postbus._tasks WHERE ending = 'halting' LIMIT 1),
        (SELECT 'expire_leases' FROM postbus._leases WHERE expires_at <= v_now LIMIT 1),
        (SELECT 'look_for_loops' FROM postbus._unsampled()),
        (SELECT 'check_tasks' FROM postbus._stall_checks ORDER BY id LIMIT 1)], NULL);
END $$;

-- Makes the suspended deliveries due for which a reply or signal has come.
CREATE FUNCTION postbus._wake_waiters() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_count integer;
    v_ids bigint[];
BEGIN
    WITH taken AS (
        DELETE FROM postbus._wakeups
        WHERE id = ANY (array(SELECT id FROM postbus._wakeups ORDER BY id LIMIT 200 FOR UPDATE SKIP LOCKED))
        RETURNING task_id, awaits
    )
    SELECT count(*), array_agg(s.delivery_id) INTO v_count, v_ids FROM taken w LEFT JOIN LATERAL (
        SELECT delivery_id FROM postbus._steps
        WHERE awaits = w.awaits AND coalesce(task_id, '') = coalesce(w.task_id, '') AND status = 'waiting' OFFSET 0
    ) s ON true;
    -- Running rows are locked too: one that is being suspended right now must be seen as waiting.
    SELECT array_agg(id) FILTER (WHERE state = 'waiting' AND run_at > v_now) INTO v_ids FROM (
        SELECT id, state, run_at FROM postbus._deliveries WHERE id = ANY (v_ids) ORDER BY id FOR NO KEY UPDATE) locked;
    IF v_ids IS NOT NULL THEN
        UPDATE postbus._deliveries SET run_at = v_now WHERE id = ANY (v_ids);
        PERFORM postbus._notify_unclaimed(v_ids);
    END IF;
    RETURN v_count;
END $$;

-- Looks once more at new unrouted messages, under the routing lock.
CREATE FUNCTION postbus._route_unrouted() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_ids text[];
BEGIN
    PERFORM postbus._lock_routing();
    -- First those that missed a subscription, which claims wait for.
    v_ids := array(SELECT message_id FROM postbus._unrouted WHERE NOT checked ORDER BY routing_version LIMIT 5000);
    PERFORM postbus._route_again(v_ids);
    -- The interval is TIME_TO_START of _engine/unknown_agents.py.
    UPDATE postbus._unrouted u SET checked = true, fails_at = (
        SELECT postbus._clock() + interval '10s' FROM postbus.outbox m WHERE m.message_id = u.message_id AND wants_reply)
    WHERE message_id = ANY (v_ids);
    INSERT INTO postbus._stall_checks (task_id)
    SELECT DISTINCT task_id FROM postbus.outbox WHERE message_id = ANY (v_ids) AND task_id || '' IS NOT NULL;
    RETURN cardinality(v_ids);
END $$;

-- Withdraws those of the unrouted requests whose recipient no bus has declared, each with its reason. The others wait on.
CREATE FUNCTION postbus._withdraw_unknown_requests(p_ids text[], p_reasons text[]) RETURNS void LANGUAGE plpgsql
SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM postbus._lock_routing();
    WITH gone AS (
        DELETE FROM postbus._unrouted u WHERE message_id = ANY (p_ids) AND NOT EXISTS (
            SELECT FROM postbus.outbox m JOIN postbus._agents a ON a.name = m.recipient
            WHERE m.message_id = u.message_id OFFSET 0)
        RETURNING message_id
    ), recorded AS (
        INSERT INTO postbus._withdrawn (delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason)
        SELECT -position, postbus._clock(), 0, message_id, recipient, key, task_id,
            p_reasons[array_position(p_ids, message_id)]
        FROM postbus.outbox WHERE message_id = ANY (array(SELECT message_id FROM gone))
        ON CONFLICT DO NOTHING
    )
    UPDATE postbus._unrouted SET fails_at = NULL
    WHERE message_id = ANY (p_ids) AND message_id NOT IN (SELECT message_id FROM gone);
    PERFORM postbus._announce_answers(p_ids);
    -- A task that was started for one agent fails as an ask does.
    PERFORM postbus._set_outcome(task_id, 'failed', NULL, reason) FROM postbus._withdrawn
    WHERE message_id = ANY (p_ids) AND message_id || '' = 'postbus.start:' || task_id;
END $$;

-- Halts the tasks whose deadline has passed. One that has ended is halted only if some of its subtree is outstanding.
CREATE FUNCTION postbus._time_out_tasks() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_task_ids text[] := array(SELECT task_id FROM postbus._tasks WHERE deadline <= v_now AND NOT deadline_is_over
        ORDER BY deadline LIMIT 200 FOR NO KEY UPDATE SKIP LOCKED);
    v_id text;
BEGIN
    UPDATE postbus._tasks SET deadline_is_over = true WHERE task_id = ANY (v_task_ids);
    FOR v_id IN SELECT task_id FROM postbus._tasks
        WHERE task_id = ANY (v_task_ids) AND halt IS NULL AND (outcome IS NULL OR postbus._has_outstanding(task_id))
        ORDER BY deadline
    LOOP
        PERFORM postbus._halt_tasks(ARRAY[v_id], 'timed_out', v_id);
    END LOOP;
    RETURN cardinality(v_task_ids);
END $$;

-- Goes on with the halting that a deadline or a failure began, or a caller that has died.
CREATE FUNCTION postbus._go_on_halting() RETURNS integer LANGUAGE sql SET lock_timeout = '200ms'
AS $$ SELECT postbus._halt_batch(NULL) $$;

-- Has a row if the task has a delivery or an open child.
CREATE FUNCTION postbus._work_left(p_task_id text) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._deliveries WHERE task_id = p_task_id
    UNION ALL SELECT * FROM postbus._open_child(p_task_id) LIMIT 1
$$;

-- Looks at the tasks in which something has ended. It publishes TaskStalled, once, for each that has no outcome, no
-- delivery and no open child left.
CREATE FUNCTION postbus._check_tasks() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_task_ids text[];
    v_wanted text[];
    v_locked text[];
    v_held text[];
    v_events postbus._outgoing[];
BEGIN
    WITH taken AS (
        DELETE FROM postbus._stall_checks
        WHERE id = ANY (array(SELECT id FROM postbus._stall_checks ORDER BY id LIMIT 2000 FOR UPDATE SKIP LOCKED))
        RETURNING task_id
    )
    SELECT coalesce(array_agg(DISTINCT task_id), '{}') INTO v_task_ids FROM taken;
    -- A task whose row is needed and held, as by a late start in a caller's open transaction, comes up again.
    v_wanted := array(SELECT task_id FROM postbus._tasks t WHERE task_id = ANY (v_task_ids) AND (ending IS NOT NULL
        OR (SELECT true FROM postbus._awaited a WHERE a.task_id = t.task_id LIMIT 1)
        OR outcome IS NULL AND NOT stall_reported AND (SELECT * FROM postbus._work_left(t.task_id)) IS NULL));
    v_locked := array(SELECT task_id FROM postbus._tasks WHERE task_id = ANY (v_wanted) FOR NO KEY UPDATE SKIP LOCKED);
    v_held := array(SELECT unnest(v_wanted) EXCEPT SELECT unnest(v_locked));
    INSERT INTO postbus._stall_checks (task_id) SELECT unnest(v_held);
    PERFORM postbus._go_on_ending(v_locked);
    -- A task that was pruned has no row, and counts as ended.
    PERFORM postbus._count_endings(v_locked || array(
        SELECT id FROM unnest(v_task_ids) id WHERE (SELECT true FROM postbus._tasks WHERE task_id = id) IS NULL));
    PERFORM postbus._wake_idle_waiters(v_task_ids);
    WITH stalled AS (
        UPDATE postbus._tasks t SET stall_reported = true
        WHERE task_id = ANY (v_locked) AND outcome IS NULL AND NOT stall_reported
            AND (SELECT * FROM postbus._work_left(t.task_id)) IS NULL
        RETURNING task_id, key, idle_outcome
    )
    SELECT array_agg(postbus._event('TaskStalled', json_build_object('task_id', task_id), task_id, key, NULL, 0, false))
    INTO v_events FROM stalled WHERE idle_outcome IS NULL OR NOT postbus._end_idle_task(task_id);
    IF v_events IS NOT NULL THEN
        PERFORM postbus._relay_batch(v_events, true);
    END IF;
    RETURN cardinality(v_task_ids) - cardinality(v_held);
END $$;
