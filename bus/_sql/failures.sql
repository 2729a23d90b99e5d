-- Runs that did not finish: retries, suspensions, dead letters and withdrawals.

-- Ends a run that did not finish. The caller holds the delivery's row, and the mailbox's lock wherever
-- a dead letter can result. Short of that the delivery keeps its mailbox, so order holds.
CREATE FUNCTION postbus._end_unfinished(
    d postbus._deliveries, p_kind text, p_delay float8, p_error text, p_traceback text
) RETURNS bigint[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_run_at timestamptz := v_now + make_interval(secs => coalesce(p_delay, 0));
BEGIN
    IF p_kind = 'stop' THEN
        -- A task that has failed refuses an undo without being halted. A replay may have reopened one since.
        SELECT coalesce(halt, nullif(outcome, 'completed')) INTO p_error FROM postbus._tasks WHERE task_id = d.task_id;
        p_kind := CASE WHEN p_error IS NULL THEN 'release' ELSE 'drop' END;
        d.stopping := false;
    END IF;
    IF p_kind = 'drop' THEN
        UPDATE postbus._deliveries SET worker = NULL WHERE id = d.id;   -- so that the worker is asked for no recheck
        PERFORM postbus._withdraw_deliveries(ARRAY[d.id], p_error);
        RETURN NULL;
    END IF;
    IF p_kind = 'crash' AND d.crashes >= 4 THEN
        p_error := format('%s. That is five crashes in a row: the handler may be killing its process or '
            'running out of memory.', p_error);
    END IF;
    IF p_kind IN ('retry', 'dead', 'crash') THEN
        INSERT INTO postbus._failures (
            delivery_id, started_at, failed_at, attempt, crashed, message_id, task_id, agent, key, worker,
            error, traceback)
        VALUES (d.id, d.started_at, v_now, d.attempts + 1, p_kind = 'crash', d.message_id, d.task_id, d.agent,
            d.key, d.worker, p_error, p_traceback);
    END IF;
    IF p_kind = 'crash' THEN
        d.crashes := d.crashes + 1;
    ELSIF p_kind <> 'release' THEN
        d.crashes := 0;
        d.attempts := d.attempts + (p_kind <> 'wait')::integer;
    END IF;
    IF p_kind = 'dead' OR d.crashes >= 5 THEN
        RETURN postbus._make_dead_letter(d, p_error);
    ELSIF p_kind = 'wait' AND NOT d.stopping THEN
        -- A wake-up takes this row's lock too. If it came first, this look sees what caused it.
        SELECT coalesce(min(CASE WHEN postbus._came_due(s, v_now) IS NULL THEN s.wake_at ELSE v_now END), 'infinity')
        INTO v_run_at FROM postbus._steps s WHERE delivery_id = d.id AND status || '' = 'waiting';
    END IF;
    UPDATE postbus._deliveries SET state = CASE p_kind WHEN 'wait' THEN 'waiting' ELSE 'ready' END,
        run_at = v_run_at, worker = NULL, token = NULL, attempts = d.attempts, crashes = d.crashes, stopping = d.stopping,
        resumes = p_kind <> 'retry' AND EXISTS (
            SELECT FROM postbus._agents WHERE name = d.agent
                AND (rate_count IS NOT NULL OR tenant_rate_count IS NOT NULL AND d.tenant <> ''))
    WHERE id = d.id;
    RETURN CASE WHEN isfinite(v_run_at) THEN ARRAY[d.id] END;
END $$;

-- Ends a run as its worker says, and charges what it spent, if the claim holds. The caller holds the mailbox's lock.
CREATE FUNCTION postbus._commit_unfinished(
    u postbus._unfinished, OUT accepted boolean, OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql AS $$
DECLARE
    d postbus._deliveries;
BEGIN
    SELECT * INTO d FROM postbus._deliveries WHERE id = u.id AND token = u.token FOR UPDATE;
    accepted := FOUND;
    IF accepted THEN
        IF u.in_clean_up AND NOT d.stopping THEN
            UPDATE postbus._deliveries SET stopping = true WHERE id = d.id RETURNING * INTO d;
        ELSIF d.stopping AND u.in_clean_up IS NOT TRUE AND u.kind IN ('retry', 'dead') THEN
            u.kind := 'stop';               -- it failed before it heard of the halt, and has cleaned up after that
        END IF;
        d.has_clean_up := u.has_clean_up IS TRUE;
        fresh := postbus._end_unfinished(d, u.kind, u.delay, u.error, u.traceback);
        IF u.charges IS NOT NULL THEN
            paused := postbus._charge(NULL, NULL, postbus._store_charges(
                ARRAY[(d.tenant, d.task_id, d.agent, d.key, d.started_at, u.charges)::postbus._bill]));
        END IF;
    END IF;
END $$;

-- Makes a dead letter and publishes DeliveryFailed. The caller holds the mailbox's lock. Returns the
-- deliveries that became ready.
CREATE FUNCTION postbus._make_dead_letter(d postbus._deliveries, p_error text) RETURNS bigint[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    m record;
    v_fresh bigint[];
BEGIN
    UPDATE postbus._deliveries SET state = 'dead', worker = NULL, token = NULL, attempts = d.attempts, resumes = false,
        has_clean_up = d.has_clean_up OR d.crashes >= 5,
        held = held AND NOT stopping AND (SELECT holds_on_dead_letter FROM postbus._agents WHERE name = d.agent)
    WHERE id = d.id;
    IF d.mailbox IS NOT NULL THEN
        v_fresh := postbus._wake_heads(ARRAY[d.agent], ARRAY[d.tenant], ARRAY[d.key]);
    END IF;
    IF d.wants_reply THEN
        PERFORM postbus._announce_answers(ARRAY[d.message_id]);
    END IF;
    -- A failure to handle a failure is reported no further, or it would never end.
    IF d.type <> 'DeliveryFailed' THEN
        SELECT topic, key, depth INTO m FROM postbus.outbox WHERE message_id = d.message_id;
        v_fresh := v_fresh || postbus._relay_batch(ARRAY[postbus._event('DeliveryFailed', json_build_object(
            'message_id', d.message_id, 'type', d.type, 'topic', coalesce(m.topic, ''), 'agent', d.agent,
            'key', d.key, 'attempts', d.attempts, 'error', p_error
        ), d.task_id, coalesce(m.key, d.key), d.message_id, m.depth + 1, d.after_end OR d.stopping)], false);
    END IF;
    IF d.task_id IS NOT NULL THEN
        INSERT INTO postbus._stall_checks (task_id) VALUES (d.task_id);
    END IF;
    RETURN v_fresh;
END $$;

-- Takes deliveries away, running or not, and frees their mailboxes. Pass at most a few thousand: each
-- mailbox costs a lock, and a default server has room for about 14,000 in all.
CREATE FUNCTION postbus._withdraw_deliveries(p_ids bigint[], p_reason text) RETURNS bigint LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
BEGIN
    PERFORM postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY (p_ids)));
    WITH gone AS (
        DELETE FROM postbus._deliveries WHERE id = ANY (p_ids) RETURNING *
    ), kept AS (
        INSERT INTO postbus._withdrawn (
            delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason, started_at)
        SELECT id, postbus._clock(), attempts, message_id, agent, key, task_id, p_reason, started_at FROM gone
        ON CONFLICT DO NOTHING
    ), checks AS (
        INSERT INTO postbus._stall_checks (task_id) SELECT DISTINCT task_id FROM gone WHERE task_id IS NOT NULL
    )
    SELECT count(*) AS count, array_agg(DISTINCT worker) AS workers,
        array_agg(agent) FILTER (WHERE mailbox IS NOT NULL) AS agents,
        array_agg(tenant) FILTER (WHERE mailbox IS NOT NULL) AS tenants,
        array_agg(key) FILTER (WHERE mailbox IS NOT NULL) AS keys,
        array_agg(message_id) FILTER (WHERE wants_reply) AS requests
    INTO v FROM gone;
    PERFORM postbus._notify_unclaimed(postbus._wake_heads(v.agents, v.tenants, v.keys));
    PERFORM postbus._request_recheck(v.workers);
    IF v.requests IS NOT NULL THEN
        PERFORM postbus._announce_answers(v.requests);
    END IF;
    RETURN v.count;
END $$;
