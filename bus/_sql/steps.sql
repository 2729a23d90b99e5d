-- Steps and waits. Only the handler that waits ever resolves its wait; others merely wake it.

-- How and when a request ended. No row while it is outstanding.
CREATE FUNCTION postbus._answer(p_message_id text)
RETURNS TABLE (status text, result text, result_type text, error text, ended_at timestamptz) LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN reply_dropped IS NULL THEN 'done' ELSE 'failed' END, reply, reply_type,
        'The reply of ' || agent || ' was ' || reply_dropped, handled_at
    FROM postbus.inbox WHERE message_id = p_message_id
    UNION ALL
    SELECT 'failed', NULL, NULL, format('%s failed: %s', agent, f.error), coalesce(f.failed_at, d.queued_at)
    FROM postbus._deliveries d LEFT JOIN LATERAL (
        SELECT error, failed_at FROM postbus._failures WHERE delivery_id = d.id ORDER BY id DESC LIMIT 1) f ON true
    WHERE message_id = p_message_id AND state = 'dead'
    UNION ALL
    SELECT 'failed', NULL, NULL, format('The request to %s was withdrawn: %s', agent, reason), withdrawn_at
    FROM postbus._withdrawn WHERE message_id = p_message_id
    LIMIT 1
$$;

-- Follows a request to whoever must finish first: the holder of its mailbox, else its own handler, and on
-- through their requests. Returns the path if it leads back to the asker, or to a join for the asker's task.
CREATE FUNCTION postbus._wait_cycle(p_asker bigint, p_request text) RETURNS text LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (
        WITH RECURSIVE chain (request, seen, path) AS (
            SELECT p_request COLLATE "C", '{}'::bigint[], ''::text COLLATE "C"
            UNION ALL
            SELECT s.awaits, c.seen || b.id, c.path || ' -> ' || b.agent || '/' || b.key
            FROM chain c CROSS JOIN LATERAL (
                SELECT r.agent, r.key, coalesce(
                    (SELECT h.id FROM postbus._deliveries h
                     WHERE h.agent = r.agent AND h.tenant = r.tenant AND h.key = r.key AND h.held),
                    r.id) AS id
                FROM postbus._deliveries r WHERE r.message_id = c.request AND r.wants_reply AND r.state <> 'dead'
                LIMIT 1
            ) b LEFT JOIN LATERAL (
                SELECT awaits FROM postbus._steps
                WHERE delivery_id = b.id AND b.id <> p_asker AND kind = 'ask' AND status || '' = 'waiting'
                    AND coalesce(wake_at, 'infinity') > statement_timestamp() + postbus._skipped() OFFSET 0
            ) s ON true
            WHERE b.id <> ALL (c.seen)
        )
        SELECT (SELECT agent || '/' || key FROM postbus._deliveries WHERE id = p_asker) || path
        FROM chain WHERE p_asker = ANY (seen) OR (
            SELECT true FROM postbus._awaited a WHERE a.task_id = (SELECT task_id FROM postbus._deliveries WHERE id = p_asker)
                AND a.delivery_id + 0 = seen[cardinality(seen)]
                AND (SELECT status FROM postbus._steps WHERE delivery_id = a.delivery_id AND name = a.name) = 'waiting'
            LIMIT 1)
        LIMIT 1);
END $$;

-- When the outcome came that _resolve_wait would find, a time-out included. Null while there is none.
CREATE FUNCTION postbus._came_due(s postbus._steps, p_now timestamptz) RETURNS timestamptz LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN least(CASE WHEN s.wake_at <= p_now THEN CASE WHEN postbus._time_is_up(s, p_now) THEN s.wake_at END END, CASE s.kind
        WHEN 'join' THEN (SELECT met_at FROM postbus._joins WHERE delivery_id = s.delivery_id AND name = s.name)
        WHEN 'signal' THEN (postbus._next_signal(s)).sent_at
        WHEN 'ask' THEN coalesce((SELECT ended_at FROM postbus._answer(s.awaits)),
            CASE WHEN postbus._wait_cycle(s.delivery_id, s.awaits) IS NOT NULL THEN p_now END)
        END);
END $$;

-- Stores a wait's outcome if it has one by now. A time-out is an outcome like any other, and beats what came later.
-- Unless p_checked is null, it takes no other signal than that.
CREATE FUNCTION postbus._resolve_wait(s postbus._steps, p_seen integer, p_checked text) RETURNS postbus._steps
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v record;
    v_signal postbus._signals;
    v_cycle text;
BEGIN
    IF s.kind = 'signal' THEN
        LOOP
            v_signal := postbus._next_signal(s);
            EXIT WHEN v_signal.signal_id IS NULL;
            IF v_signal.signal_id <> p_checked THEN
                RETURN s;
            ELSIF postbus._take_signal(s, v_signal.signal_id, NULL) THEN
                s.status := 'done';
                s.result := v_signal.value;
                s.result_type := v_signal.signal_id;
                s.actor := v_signal.actor;
                EXIT;
            END IF;
        END LOOP;
    ELSIF s.kind = 'ask' THEN
        SELECT * INTO v FROM postbus._answer(s.awaits);
        IF v.ended_at <= coalesce(s.wake_at, 'infinity') THEN
            s.status := v.status;
            s.result := v.result;
            s.result_type := v.result_type;
            s.error := v.error;
        ELSIF NOT FOUND THEN
            v_cycle := postbus._wait_cycle(s.delivery_id, s.awaits);
            IF v_cycle IS NOT NULL THEN
                s.status := 'failed';
                s.error := format('Wait cycle: %s. Each holds its mailbox while it waits for the next. '
                    'Use send for one of these calls, or give the callee another key.', v_cycle);
                PERFORM postbus._withdraw_deliveries(array(
                    SELECT id FROM postbus._deliveries WHERE message_id = s.awaits AND wants_reply), s.error);
            END IF;
        END IF;
    END IF;
    IF s.kind = 'join' THEN
        s := postbus._resolve_join(s, postbus._time_is_up(s, v_now));
    ELSIF s.status = 'waiting' AND s.wake_at <= v_now THEN
        IF postbus._time_is_up(s, v_now) THEN
            s.status := CASE s.kind WHEN 'sleep' THEN 'done' ELSE 'timed_out' END;
        END IF;
    END IF;
    IF s.status <> 'waiting' THEN
        UPDATE postbus._steps SET status = s.status, result = s.result, result_type = s.result_type,
            error = s.error, actor = s.actor, finished_at = v_now, seen = p_seen
        WHERE delivery_id = s.delivery_id AND name = s.name;
    END IF;
    RETURN s;
END $$;

-- Stores steps for the deliveries whose tokens still hold. Writing one twice changes nothing, so the
-- client may repeat a call whose answer was lost. The caller holds the worker's lock, which keeps
-- eviction out.
-- `halted` has the tokens of the runs whose task is halted. Their steps and sleeps are stored, but no write that has
-- messages or waits for others.
CREATE FUNCTION postbus._store_steps(
    p_steps postbus._step_write[],
    OUT refused bigint[], OUT waits postbus._step_state[], OUT fresh bigint[], OUT paused text[], OUT halted bigint[]
) LANGUAGE plpgsql SET enable_nestloop = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_ids bigint[];
    v_tokens bigint[];
    v_locking bigint[];
    v_has_records boolean;
    v_has_waits boolean;
    v_has_undos boolean;
    v record;
    w record;
    s postbus._steps;
BEGIN
    SELECT array_agg(DISTINCT delivery_id), array_agg(DISTINCT token), bool_or(status = 'recorded'),
        array_agg(delivery_id) FILTER (WHERE kind <> 'step'), bool_or(status IN ('waiting', 'abandoned')),
        bool_or(kind = 'undo')
    INTO v_ids, v_tokens, v_has_records, v_locking, v_has_waits, v_has_undos FROM unnest(p_steps);
    -- Steps that publish or wait lock their delivery, so that they cannot follow its withdrawal.
    IF v_locking IS NOT NULL THEN
        PERFORM FROM postbus._deliveries WHERE id = ANY (v_locking) FOR KEY SHARE;
    END IF;
    IF v_has_records THEN
        p_steps := postbus._record_messages(p_steps, v_now);
    END IF;
    -- A run learns here of a halt or a spent budget, before its next step can begin.
    SELECT array_agg(token) FILTER (WHERE bar = 'halted'), array_agg(task_id) FILTER (WHERE bar = 'paused')
    INTO halted, paused FROM (
        SELECT token, task_id, (
            SELECT CASE WHEN postbus._is_halted(t, d.after_end) THEN 'halted' WHEN postbus._is_paused(t) THEN 'paused' END
            FROM postbus._tasks t WHERE t.task_id = d.task_id) AS bar
        FROM postbus._deliveries d WHERE id = ANY (v_ids) AND token = ANY (v_tokens) AND task_id || '' IS NOT NULL
        OFFSET 0) runs;
    IF v_has_undos THEN
        halted := halted || postbus._store_undos(p_steps);
    END IF;
    IF v_has_undos OR halted IS NOT NULL THEN
        p_steps := array(SELECT p FROM unnest(p_steps) p WHERE kind <> 'undo'
            AND (token = ANY (halted) AND (messages IS NOT NULL OR status = 'waiting' AND kind <> 'sleep')) IS NOT TRUE);
    END IF;

    WITH held AS (
        SELECT id, token, message_id, task_id, agent, tenant, key, crashes, started_at FROM postbus._deliveries
        WHERE id = ANY (v_ids) AND token = ANY (v_tokens)
    ), writes AS (
        -- Of two writes to one step, such as a wait and its abandonment, the later counts.
        SELECT DISTINCT ON (p.delivery_id, p.name) p.*, h.message_id, h.task_id, h.agent, h.tenant, h.key, h.crashes,
            h.started_at AS run_started_at
        FROM unnest(p_steps) WITH ORDINALITY p JOIN held h USING (token)
        ORDER BY p.delivery_id, p.name, p.ordinality DESC
    ), stored AS (
        INSERT INTO postbus._steps AS old (
            delivery_id, name, kind, status, result, message_id, task_id, agent, key, awaits,
            version, follows, fork, within, subject, digest, site, raised, error, prompt, details, schema, question,
            seen, once, started_at, finished_at, wake_at, run_started_at)
        SELECT delivery_id, name, kind, status, result, message_id, task_id, agent, key, awaits,
            version, follows, fork, within, subject, digest, site, raised, error, (question).*,
            CASE WHEN status <> 'waiting' THEN seen END, status = 'started',
            v_now - make_interval(secs => coalesce(elapsed, 0)), CASE WHEN status IN ('done', 'failed') THEN v_now END,
            v_now + make_interval(secs => timeout), run_started_at
        FROM writes ORDER BY ordinality
        -- A final status stays. What the handler met in place of the outcome may still be added.
        ON CONFLICT (delivery_id, name) DO UPDATE SET seen = excluded.seen, raised = excluded.raised,
            (status, result, error, finished_at) = (
                SELECT excluded.status, excluded.result, excluded.error, excluded.finished_at
                WHERE old.status IN ('started', 'waiting', 'abandoned')
                UNION ALL SELECT old.status, old.result, old.error, old.finished_at LIMIT 1)
            WHERE old.status IN ('started', 'waiting', 'abandoned') AND old.status <> excluded.status
                OR excluded.raised IS NOT NULL
        RETURNING delivery_id, name, awaits
    ), changed AS (
        -- An ask that is taken up again keeps its first request, and sends no other.
        SELECT writes.*, CASE WHEN stored.awaits IS NOT DISTINCT FROM writes.awaits THEN messages END AS outgoing
        FROM writes JOIN stored USING (delivery_id, name)
        WHERE messages IS NOT NULL OR charges IS NOT NULL OR crashes > 0
    )
    SELECT array(SELECT unnest(v_tokens) EXCEPT SELECT token FROM held) AS refused,
        array(SELECT unnest(outgoing) FROM (SELECT outgoing FROM changed ORDER BY ordinality) o) AS messages,
        array_agg(delivery_id) FILTER (WHERE crashes > 0 AND status <> 'started') AS recovered,
        array_agg(task_id) AS task_ids, array_agg(cardinality(outgoing)) AS counts,
        postbus._store_charges(array_agg(ROW(tenant, task_id, agent, key, run_started_at, charges)::postbus._bill)
            FILTER (WHERE charges IS NOT NULL)) AS spent
    INTO v FROM changed;
    refused := v.refused;

    IF v.recovered IS NOT NULL THEN
        UPDATE postbus._deliveries SET crashes = 0 WHERE id = ANY (v.recovered);
    END IF;
    IF cardinality(v.messages) > 0 THEN
        fresh := postbus._relay_batch(v.messages, false);
    END IF;
    IF v.task_ids IS NOT NULL THEN
        paused := paused || postbus._charge(v.task_ids, v.counts, v.spent);
    END IF;
    IF NOT v_has_waits THEN
        RETURN;
    END IF;
    FOR w IN SELECT delivery_id, token, name, status, seen, digest, error, question, signal_id, members
        FROM unnest(p_steps)
        WHERE (status = 'waiting' OR status = 'abandoned' AND kind = 'signal') AND token <> ALL (refused)
    LOOP
        IF w.status = 'abandoned' THEN
            PERFORM postbus._give_back_signal(w.delivery_id, w.name);
            CONTINUE;
        END IF;
        SELECT * INTO s FROM postbus._steps WHERE delivery_id = w.delivery_id AND name = w.name;
        IF s.status = 'waiting' AND s.kind = 'signal' THEN
            PERFORM postbus._update_question(s, w.question, w.digest);
            IF w.error IS NOT NULL THEN
                PERFORM postbus._take_signal(s, w.signal_id, w.error);
            END IF;
        END IF;
        IF s.status = 'waiting' AND w.members IS NOT NULL THEN
            PERFORM postbus._open_join(s, w.members);
        END IF;
        IF s.status = 'waiting' AND w.seen IS NOT NULL THEN
            s := postbus._resolve_wait(s, w.seen, w.signal_id);
        END IF;
        IF s.status = 'waiting' AND w.signal_id IS NOT NULL THEN
            SELECT value, signal_id INTO s.result, s.result_type FROM postbus._next_signal(s);
        END IF;
        waits := waits || ROW(w.token, s.name, s.status, s.result, s.result_type, s.error, s.awaits,
            extract(epoch FROM s.wake_at - postbus._clock()),
            CASE WHEN s.status = 'waiting' AND w.seen IS NULL THEN postbus._came_due(s, v_now) END, s.actor
        )::postbus._step_state;
    END LOOP;
END $$;

-- A delivery's journal, with the columns that an Entry of _engine/retrace reads.
CREATE VIEW postbus._entries AS
SELECT delivery_id, name, kind, subject, digest, site, once, status, result, result_type, error, raised, seen, version,
    follows, fork, within, excused, message_id, position, finished_at, actor,
    left(prompt, 601) || coalesce(' ' || left(details, 601), '') AS shown,
    CASE WHEN version IS NULL AND kind = 'ask' THEN (
        SELECT json_build_array(m.key, m.payload)::text FROM postbus.outbox m WHERE m.message_id = s.awaits) END AS request
FROM postbus._steps s;
