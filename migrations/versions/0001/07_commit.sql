-- Ending runs. Every write is fenced by the claim's random token, so a worker that lost a delivery
-- writes nothing for it, and a repeated call finds nothing left to do.

CREATE TYPE postbus._done AS (
    id bigint, token bigint, mailbox integer,
    turn bigint, state text,                -- a null state is unchanged
    messages postbus._message[], reply text, reply_type text,
    outcome text, result text,              -- completed with a result, or failed with a reason
    tokens bigint, cost numeric, reply_dropped text
);

-- kind: retry, dead, crash, wait, drop (by an intervention), or release (handed back, at no cost)
CREATE TYPE postbus._undone AS (
    id bigint, token bigint, mailbox integer, kind text, delay float8, error text, traceback text,
    tokens bigint, cost numeric
);

-- Makes a dead letter and publishes DeliveryFailed. The caller holds the mailbox's lock. Returns the
-- deliveries that became ready.
CREATE FUNCTION postbus._bury(d postbus._deliveries, p_error text) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    m record;
    v_fresh bigint[];
BEGIN
    UPDATE postbus._deliveries SET state = 'dead', worker = NULL, token = NULL, attempts = d.attempts,
        held = held AND (SELECT holds_on_dead_letter FROM postbus._agents WHERE name = d.agent)
    WHERE id = d.id;
    IF d.mailbox IS NOT NULL THEN
        v_fresh := postbus._wake_heads(ARRAY[d.agent], ARRAY[d.key]);
    END IF;
    IF d.wants_reply THEN
        PERFORM postbus._announce_answers(ARRAY[d.message_id]);
    END IF;
    -- A failure to handle a failure is reported no further, or it would never end.
    IF d.type <> 'DeliveryFailed' THEN
        SELECT topic, key, depth INTO m FROM postbus.outbox WHERE message_id = d.message_id;
        v_fresh := v_fresh || postbus._relay(ARRAY[postbus._event('DeliveryFailed', json_build_object(
            'message_id', d.message_id, 'type', d.type, 'topic', coalesce(m.topic, ''), 'agent', d.agent,
            'key', d.key, 'attempts', d.attempts, 'error', p_error
        ), d.task_id, coalesce(m.key, d.key), d.message_id, m.depth + 1, d.aftermath)], false);
    END IF;
    RETURN v_fresh;
END $$;

-- Ends a run that did not finish. The caller holds the delivery's row, and the mailbox's lock wherever
-- a dead letter can result. Short of that the delivery keeps its mailbox, so order holds.
CREATE FUNCTION postbus._set_back(
    d postbus._deliveries, p_kind text, p_delay float8, p_error text, p_traceback text
) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_run_at timestamptz := v_now + make_interval(secs => coalesce(p_delay, 0));
BEGIN
    IF p_kind = 'drop' THEN
        UPDATE postbus._deliveries SET worker = NULL WHERE id = d.id;   -- it needs no recall
        PERFORM postbus._withdraw(ARRAY[d.id], p_error);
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
        RETURN postbus._bury(d, p_error);
    ELSIF p_kind = 'wait' THEN
        -- A wake-up takes this row's lock too. If it came first, this look sees what caused it.
        SELECT coalesce(min(CASE WHEN postbus._can_settle(s) THEN v_now ELSE s.wake_at END), 'infinity')
        INTO v_run_at FROM postbus._steps s WHERE delivery_id = d.id AND status || '' = 'waiting';
    END IF;
    UPDATE postbus._deliveries SET state = CASE p_kind WHEN 'wait' THEN 'waiting' ELSE 'ready' END,
        run_at = v_run_at, worker = NULL, token = NULL, attempts = d.attempts, crashes = d.crashes
    WHERE id = d.id;
    RETURN CASE WHEN isfinite(v_run_at) THEN ARRAY[d.id] END;
END $$;

-- Has a row if the task's end bars this delivery from committing.
CREATE FUNCTION postbus._halted(p_task_id text, p_aftermath boolean) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._tasks
    WHERE task_id = p_task_id AND (outcome = 'cancelled' OR outcome = 'timed_out' AND NOT p_aftermath) OFFSET 0
$$;

-- Commits finished handlers: inbox row, state, outgoing messages and task outcome together. The caller
-- holds the mailboxes' locks.
CREATE FUNCTION postbus._finish(p_done postbus._done[], OUT accepted bigint[], OUT fresh bigint[], OUT paused text[])
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_ids bigint[];
    v_tokens bigint[];
    v_messages postbus._message[];
    v_agents text[];                        -- with v_keys, the mailboxes that may have a row to wake
    v_keys text[];
    v_requests text[];
    v_effects postbus._task_effect[];
    one postbus._done := p_done[1];
    m postbus._message;
    v_dead_end boolean := true;
    ended record;
    d postbus._deliveries;
BEGIN
    -- As in _relay, one alone is spared the start of the statement for a batch.
    IF cardinality(p_done) = 1 THEN
        v_ids := ARRAY[one.id];
        v_tokens := ARRAY[one.token];
        DELETE FROM postbus._deliveries g WHERE id = one.id AND token = one.token AND NOT stale
            AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.aftermath)))
        RETURNING message_id, task_id, agent, key, attempts, started_at, worker, wants_reply,
            mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._parked(g.mailbox)) AS has_parked
        INTO ended;
        IF FOUND THEN
            INSERT INTO postbus.inbox (
                delivery_id, started_at, handled_at, turn, attempts, message_id, agent, key, task_id, worker,
                reply, reply_type, reply_dropped)
            VALUES (one.id, ended.started_at, v_now, one.turn, ended.attempts + 1, ended.message_id, ended.agent,
                ended.key, ended.task_id, ended.worker, one.reply, one.reply_type, one.reply_dropped);
            IF one.turn IS NOT NULL THEN
                INSERT INTO postbus._states AS old (updated_at, turn, agent, key, state)
                VALUES (v_now, one.turn, ended.agent, ended.key, one.state)
                ON CONFLICT (agent, key) DO UPDATE SET turn = excluded.turn, state = coalesce(excluded.state, old.state),
                    updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END;
            END IF;
            accepted := v_ids;
            v_messages := one.messages;
            IF ended.has_parked THEN
                v_agents := ARRAY[ended.agent];
                v_keys := ARRAY[ended.key];
            END IF;
            IF ended.wants_reply THEN
                v_requests := ARRAY[ended.message_id];
            END IF;
            IF ended.task_id IS NOT NULL OR one.tokens IS NOT NULL OR one.cost IS NOT NULL THEN
                FOREACH m IN ARRAY coalesce(v_messages, '{}') LOOP
                    v_dead_end := (m.task_id = ended.task_id) IS NOT TRUE;
                    EXIT WHEN NOT v_dead_end;
                END LOOP;
                v_effects := ARRAY[ROW(ended.task_id, ended.agent, one.outcome, one.result, cardinality(v_messages),
                    one.tokens, one.cost, v_dead_end)::postbus._task_effect];
            END IF;
        END IF;
    ELSE
        -- "= ANY", not a join: with statistics from an empty table, a join reads the whole backlog.
        SELECT array_agg(id), array_agg(token) INTO v_ids, v_tokens FROM unnest(p_done);
        WITH done AS (
            DELETE FROM postbus._deliveries g USING unnest(p_done) p
            WHERE g.id = ANY (v_ids) AND g.token = p.token AND NOT stale
                AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.aftermath)))
            RETURNING p.*, message_id, task_id, agent, key, attempts, started_at, worker, wants_reply,
                g.mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._parked(g.mailbox)) AS has_parked
        ), logged AS (
            INSERT INTO postbus.inbox (
                delivery_id, started_at, handled_at, turn, attempts, message_id, agent, key, task_id, worker,
                reply, reply_type, reply_dropped)
            SELECT id, started_at, v_now, turn, attempts + 1, message_id, agent, key, task_id, worker,
                reply, reply_type, reply_dropped
            FROM done
        ), saved AS (
            INSERT INTO postbus._states AS old (updated_at, turn, agent, key, state)
            SELECT v_now, turn, agent, key, state FROM done WHERE turn IS NOT NULL
            ON CONFLICT (agent, key) DO UPDATE SET turn = excluded.turn, state = coalesce(excluded.state, old.state),
                updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END
        )
        SELECT array_agg(id), array(SELECT unnest(messages) FROM done WHERE messages IS NOT NULL),
            array_agg(agent) FILTER (WHERE has_parked), array_agg(key) FILTER (WHERE has_parked),
            array_agg(message_id) FILTER (WHERE wants_reply),
            array_agg(ROW(task_id, agent, outcome, result, cardinality(messages), tokens, cost, NOT EXISTS (
                SELECT FROM unnest(messages) o WHERE o.task_id = done.task_id))::postbus._task_effect
            ) FILTER (WHERE task_id IS NOT NULL OR tokens IS NOT NULL OR cost IS NOT NULL)
        INTO accepted, v_messages, v_agents, v_keys, v_requests, v_effects FROM done;
    END IF;

    IF v_agents IS NOT NULL THEN
        fresh := postbus._wake_heads(v_agents, v_keys);
    END IF;
    IF cardinality(v_messages) > 0 THEN
        fresh := fresh || postbus._relay(v_messages, false);
    END IF;
    IF v_requests IS NOT NULL THEN
        PERFORM postbus._announce_answers(v_requests);
    END IF;
    -- What is ours but was refused goes back, to run on the new state or to be withdrawn.
    IF cardinality(accepted) IS DISTINCT FROM cardinality(v_ids) THEN
        FOR d IN SELECT * FROM postbus._deliveries WHERE id = ANY (v_ids) AND token = ANY (v_tokens) FOR UPDATE LOOP
            fresh := fresh || postbus._set_back(d, 'release', 0, NULL, NULL);
        END LOOP;
    END IF;
    IF v_effects IS NOT NULL THEN
        paused := postbus._apply_effects(v_effects);
    END IF;
END $$;

-- For a handler that used ctx.session(): commits on that connection, in the user's transaction.
-- On false, roll back.
CREATE FUNCTION postbus._finish_in_session(p_done postbus._done[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v record;
BEGIN
    -- The locks last until the client sends COMMIT, which a frozen client never does.
    PERFORM set_config('idle_in_transaction_session_timeout', '10s', true);
    PERFORM postbus._lock_mailboxes(ARRAY[p_done[1].mailbox]);
    SELECT * INTO v FROM postbus._finish(p_done);
    PERFORM postbus._announce(v.fresh);
    RETURN v.accepted IS NOT NULL;
END $$;
