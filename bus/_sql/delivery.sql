-- A message's way: it is published, relayed, claimed (in claims.sql) and finished. These are the general paths, which
-- hold the rules; fast_paths.sql has shorter ones for common cases.

-- 1. Publishing. For shared commits: a duplicate id in someone's open transaction would hold the whole batch, so this
-- gives up early, and _engine/publish.py then tries each publish alone.
CREATE FUNCTION postbus._publish_batch(p_messages postbus._outgoing[]) RETURNS integer
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
BEGIN
    RETURN cardinality(postbus._relay_batch(p_messages, true));
END $$;

-- For a caller's transaction, which an error would spoil: returns the text of a conflict, or null. Only a message that
-- comes alone may have an id that its caller chose. Several share their task and tenant.
CREATE FUNCTION postbus._publish_in_transaction(p_messages postbus._outgoing[]) RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off AS $$
DECLARE
    v_conflict text := CASE WHEN p_messages[1].task_id IS NOT NULL THEN postbus._foreign_task(p_messages[:1]) END;
    v_tenant text := postbus._tenant_of(
        p_messages[1].tenant, p_messages[1].message_id, p_messages[1].task_id, p_messages[1].caused_by);
BEGIN
    IF v_tenant <> '' THEN
        v_conflict := coalesce(v_conflict, postbus._being_erased(ARRAY[v_tenant]));
    END IF;
    IF v_conflict IS NULL AND postbus._relay_batch(p_messages, true, false) IS NULL THEN
        RETURN postbus._conflict(p_messages);
    END IF;
    RETURN v_conflict;
END $$;

-- The hook of the interventions that a new message has yet to meet: see _engine/late_checks.py.
CREATE FUNCTION postbus._unchecked(settings text, sender text, recipient text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN sender = 'postbus' OR settings::json -> 'checked' IS NOT NULL THEN NULL
        WHEN recipient IS NULL THEN 'publish' ELSE 'send' END
$$;

-- 2. Relaying. Stores the messages whose ids are new, with their deliveries. It is part of the publishing statement, so
-- it cannot lag or skip a late commit. Returns the ready deliveries; with p_notify it wakes their workers itself.
-- With p_compare it raises if an id is stored with other content.
CREATE FUNCTION postbus._relay_batch(p_messages postbus._outgoing[], p_notify boolean, p_compare boolean DEFAULT true)
RETURNS bigint[] LANGUAGE plpgsql SET enable_nestloop = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz;
    v_recipients postbus._recipient[];
    v_ready bigint[];
    v_opens_task boolean;
    v_dropped text[];
    v_notified bigint;
    v_stored bigint;
    v_tenants text[];                       -- of the messages from outside
BEGIN
    IF cardinality(p_messages) = 1 THEN
        v_recipients := postbus._simple_recipients(p_messages[1]);
        IF v_recipients IS NOT NULL THEN
            v_ready := postbus._relay_one(p_messages[1], v_recipients, p_notify, NULL, NULL);
            IF v_ready IS NULL AND p_compare THEN
                PERFORM postbus._refuse_conflict(p_messages);
            ELSIF v_ready IS NOT NULL AND v_recipients[1].tenant <> '' AND p_messages[1].sender IS NULL THEN
                PERFORM postbus._refuse_erased(ARRAY[v_recipients[1].tenant]);
            END IF;
            RETURN v_ready;
        END IF;
    END IF;
    v_now := postbus._clock();
    WITH stored AS (
        INSERT INTO postbus.outbox (
            message_id, task_id, topic, key, type, payload, recipient, priority, sender, sender_key,
            caused_by, depth, after_end, wants_reply, trace, dropped, published_at, due_at, untyped, origin,
            unchecked, tenant)
        SELECT message_id, task_id, topic, key, type, payload, recipient, coalesce(priority, 0), sender,
            sender_key, caused_by, coalesce(depth, 0), after_end IS TRUE, wants_reply IS TRUE, trace, dropped,
            v_now, v_now + make_interval(secs => delay), settings::json -> 'untyped' IS NOT NULL,
            settings::json ->> 'origin', postbus._unchecked(settings, sender, recipient),
            postbus._tenant_of(tenant, message_id, task_id, caused_by)
        FROM unnest(p_messages)
        ON CONFLICT DO NOTHING
        RETURNING position, message_id, task_id, topic, key, type, recipient, priority, sender, sender_key,
            after_end, wants_reply, due_at, dropped, tenant
    ), routes AS MATERIALIZED (
        SELECT * FROM (SELECT DISTINCT type, topic, recipient FROM stored) k,
            LATERAL (SELECT * FROM postbus._routes(k.type, k.topic, k.recipient) OFFSET 0) r
    ), routed AS (
        SELECT DISTINCT ON (position, agent, key) * FROM (
            SELECT m.position, m.message_id, m.task_id, m.topic, m.type, m.priority, m.sender, m.after_end,
                m.wants_reply, m.due_at, m.tenant, r.agent, r.per, r.counts,
                postbus._instance(r.per, r.instance, m.key, m.task_id) AS key
            FROM stored m LEFT JOIN routes r
                ON (r.type, r.topic, coalesce(r.recipient, '')) = (m.type, m.topic, coalesce(m.recipient, ''))
                AND NOT postbus._is_own_publish(r.agent, r.per, postbus._instance(r.per, r.instance, m.key, m.task_id),
                    m.message_id, m.task_id, m.recipient, m.sender, m.sender_key)
            WHERE m.dropped IS NULL) matched
        ORDER BY position, agent, key, counts DESC
    ), delivered AS (
        -- A mailbox's later rows start parked: whoever ends the first one wakes the next.
        INSERT INTO postbus._deliveries (
            message_id, task_id, agent, tenant, key, type, mailbox, priority, after_end, wants_reply,
            place, queued_at, due_at, run_at, state)
        SELECT message_id, task_id, agent, tenant, key, type, mailbox, priority, after_end, wants_reply,
            position, v_now, due_at, coalesce(due_at, v_now),
            CASE WHEN mailbox IS NOT NULL AND due_at IS NULL
                AND row_number() OVER (PARTITION BY queue, agent, tenant, key, due_at ORDER BY position) > 1
                THEN 'parked' ELSE 'ready' END
        FROM (
            SELECT *, CASE WHEN per IS NOT NULL THEN postbus._mailbox(agent, tenant, key) END AS mailbox,
                CASE WHEN per IS NULL THEN position ELSE postbus._mailbox(agent, tenant, key) END AS queue
            FROM routed WHERE agent IS NOT NULL) owed
        ORDER BY position
        RETURNING id, agent, state
    ), unrouted AS (
        INSERT INTO postbus._unrouted (position, message_id, topic, type, overheard, routing_version)
        SELECT position, message_id, topic, type, count(agent) > 0,
            (SELECT coalesce(max(routing_version), 0) FROM postbus._agents)
        FROM routed
        WHERE sender IS DISTINCT FROM 'postbus' AND EXISTS (SELECT FROM routed WHERE counts IS NOT TRUE)
        GROUP BY position, message_id, topic, type HAVING bool_or(counts) IS NOT TRUE
    )
    SELECT array_agg(id), (SELECT count(*) FROM stored),
        EXISTS (SELECT FROM stored WHERE postbus._opens_task(message_id, task_id, sender)),
        (SELECT array_agg(message_id) FROM stored WHERE dropped IS NOT NULL),
        (SELECT array_agg(tenant) FROM stored WHERE tenant <> '' AND sender IS NULL),
        (SELECT count(postbus._notify(agent, count)) FROM (
            SELECT agent, count(*) FROM delivered WHERE p_notify AND state = 'ready' GROUP BY agent) agents)
    INTO v_ready, v_stored, v_opens_task, v_dropped, v_tenants, v_notified
    FROM delivered WHERE state = 'ready';

    IF v_tenants IS NOT NULL THEN
        PERFORM postbus._refuse_erased(v_tenants);
    END IF;
    IF v_stored < cardinality(p_messages) AND p_compare THEN
        PERFORM postbus._refuse_conflict(p_messages);
    END IF;
    IF v_dropped IS NOT NULL THEN
        PERFORM postbus._record_drops(v_dropped);
    END IF;
    IF v_opens_task THEN
        PERFORM postbus._open_tasks(p_messages, v_now);
    END IF;
    RETURN v_ready;
END $$;

-- 3. Finishing. Commits handlers' inbox rows, states, outgoing messages and task outcomes together. The caller holds
-- the mailboxes' locks. Every write is fenced by the claim's random token, so a worker that lost a delivery writes
-- nothing for it, and a repeated call finds nothing left to do.
CREATE FUNCTION postbus._finish(
    p_finished postbus._finished[], OUT accepted bigint[], OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_ids bigint[];
    v_tokens bigint[];
    v_messages postbus._outgoing[];
    v_agents text[];                        -- with the next two, the mailboxes that may have a row to wake
    v_tenants text[];
    v_keys text[];
    v_requests text[];
    v_effects postbus._task_effect[];
    v_bills postbus._bill[];
    v_spent postbus._usage[];
    d postbus._deliveries;
BEGIN
    -- "= ANY", not a join: with statistics from an empty table, a join reads the whole backlog.
    SELECT array_agg(id), array_agg(token) INTO v_ids, v_tokens FROM unnest(p_finished);
    WITH done AS (
        DELETE FROM postbus._deliveries g USING unnest(p_finished) p
        WHERE g.id = ANY (v_ids) AND g.token = p.token AND NOT stale
            AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.after_end)))
        RETURNING p.*, message_id, task_id, agent, tenant, key, attempts, started_at, worker, wants_reply,
            g.mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._parked_in(g.mailbox)) AS has_parked
    ), logged AS (
        INSERT INTO postbus.inbox (
            delivery_id, started_at, handled_at, ordinal, attempts, message_id, agent, key, task_id, worker,
            reply, reply_type, reply_dropped, tenant)
        SELECT id, started_at, v_now, ordinal, attempts + 1, message_id, agent, key, task_id, worker,
            reply, reply_type, reply_dropped, tenant
        FROM done
    ), saved AS (
        INSERT INTO postbus._states AS old (updated_at, ordinal, agent, tenant, key, state)
        SELECT v_now, ordinal, agent, tenant, key, state FROM done WHERE ordinal IS NOT NULL
        ON CONFLICT (agent, tenant, key) DO UPDATE SET
            ordinal = excluded.ordinal, state = coalesce(excluded.state, old.state),
            updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END
    )
    SELECT array_agg(id), array(SELECT unnest(messages) FROM done WHERE messages IS NOT NULL),
        array_agg(agent) FILTER (WHERE has_parked), array_agg(tenant) FILTER (WHERE has_parked),
        array_agg(key) FILTER (WHERE has_parked), array_agg(message_id) FILTER (WHERE wants_reply),
        array_agg(ROW(task_id, outcome, result, cardinality(messages), message_id ^@ 'postbus.undo:' OR NOT EXISTS (
            SELECT FROM unnest(messages) o WHERE o.task_id = done.task_id AND o.delay IS NULL),
            CASE outcome WHEN 'failed' THEN array(SELECT o.message_id FROM unnest(messages) o) END)::postbus._task_effect
        ) FILTER (WHERE task_id IS NOT NULL),
        array_agg(ROW(tenant, task_id, agent, key, started_at, charges)::postbus._bill) FILTER (WHERE charges IS NOT NULL)
    INTO accepted, v_messages, v_agents, v_tenants, v_keys, v_requests, v_effects, v_bills FROM done;

    v_spent := postbus._store_charges(v_bills);
    IF v_agents IS NOT NULL THEN
        fresh := postbus._wake_heads(v_agents, v_tenants, v_keys);
    END IF;
    IF cardinality(v_messages) > 0 THEN
        fresh := fresh || postbus._relay_batch(v_messages, false);
    END IF;
    IF v_requests IS NOT NULL THEN
        PERFORM postbus._announce_answers(v_requests);
    END IF;
    -- What is ours but was refused goes back, to run on the new state or to be withdrawn. What it spent is spent.
    IF cardinality(accepted) IS DISTINCT FROM cardinality(v_ids) THEN
        FOR d IN SELECT * FROM postbus._deliveries WHERE id = ANY (v_ids) AND token = ANY (v_tokens) FOR UPDATE LOOP
            v_spent := v_spent || postbus._store_charges((
                SELECT array_agg(ROW(d.tenant, d.task_id, d.agent, d.key, d.started_at, charges)::postbus._bill)
                FROM unnest(p_finished) WHERE token = d.token AND charges IS NOT NULL));
            fresh := fresh || postbus._end_unfinished(d, CASE WHEN d.stale THEN 'release' ELSE 'stop' END, 0, NULL, NULL);
        END LOOP;
    END IF;
    IF v_effects IS NOT NULL OR v_spent IS NOT NULL THEN
        paused := postbus._apply_effects(v_effects, v_spent);
    END IF;
END $$;

-- For a handler that used ctx.session(): commits on that connection, in the user's transaction.
-- On false, roll back.
CREATE FUNCTION postbus._finish_in_session(p_finished postbus._finished[]) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
BEGIN
    -- The locks last until the client sends COMMIT, which a frozen client never does.
    PERFORM set_config('idle_in_transaction_session_timeout', '10s', true);
    PERFORM postbus._lock_mailboxes(ARRAY[p_finished[1].mailbox]);
    SELECT * INTO v FROM postbus._finish(p_finished);
    PERFORM postbus._notify_unclaimed(v.fresh);
    RETURN v.accepted IS NOT NULL;
END $$;

-- A worker's one call, the exchange: it stores steps, ends runs, and claims new work. It returns a row for each claim,
-- and a last one with nothing but notes. It gives up on a lock early. The worker then commits each item alone, so that
-- one that is blocked, say by a caller's open transaction, holds up no other.
-- The arguments from p_token on are those of _claim and _lock_due.
CREATE FUNCTION postbus._commit_and_claim(
    p_worker text, p_epoch integer,
    p_steps postbus._step_write[], p_finished postbus._finished[], p_unfinished postbus._unfinished[],
    p_token bigint, p_want integer, p_agents text[], p_since timestamptz[], p_after bigint[], p_limited text[],
    p_suspects integer, p_turns text DEFAULT NULL
) RETURNS SETOF postbus._claimed LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_handles jsonb;
    v_now timestamptz;
    v_fresh bigint[];                       -- the deliveries that this call made ready
    v_is_hop boolean;
    v_called boolean;                       -- an assignment calls a function at less cost than PERFORM
    v_stored record;
    v_ended record;
    v_finished record;
    v_due bigint[];
    v_taken integer := 0;
    v_claim record;
    notes postbus._commit_notes;
    c postbus._claimed;
    u postbus._unfinished;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE EXCEPTION USING ERRCODE = 'PB003', MESSAGE = 'Postbus needs READ COMMITTED. Run: '
            'ALTER ROLE CURRENT_USER SET default_transaction_isolation = ''read committed''';
    ELSIF current_setting('transaction_read_only') = 'on' THEN
        PERFORM postbus._check_primary();
    END IF;
    -- Eviction and _reconnect_worker take this lock alone. An advisory lock writes nothing, so an idle call is free.
    v_called := pg_advisory_xact_lock_shared(hashtext('postbus.worker'), hashtext(p_worker)) IS NULL;
    SELECT handles INTO v_handles FROM postbus._workers WHERE name = p_worker AND epoch = coalesce(p_epoch, epoch);
    IF NOT FOUND THEN
        RAISE EXCEPTION USING ERRCODE = 'PB002', MESSAGE = 'This worker was evicted, or has reconnected since.';
    END IF;

    IF cardinality(p_finished) = 1 AND p_unfinished IS NULL THEN
        v_called := pg_advisory_xact_lock(hashtext('postbus.mailbox'), p_finished[1].mailbox) IS NULL;
        v_is_hop := cardinality(p_finished[1].messages) = 1 AND p_steps IS NULL
            AND p_finished[1].outcome IS DISTINCT FROM 'failed' AND p_want > 0 AND p_since IS NULL AND p_limited IS NULL;
    ELSIF p_finished IS NOT NULL OR p_unfinished IS NOT NULL THEN
        PERFORM postbus._lock_mailboxes(array(
            SELECT mailbox FROM unnest(p_finished) UNION ALL SELECT mailbox FROM unnest(p_unfinished)));
    END IF;
    IF p_steps IS NOT NULL THEN
        v_stored := postbus._store_steps(p_steps);
        v_fresh := v_stored.fresh;
        notes := (NULL, v_stored.refused, v_stored.waits, v_stored.paused, NULL, v_stored.halted, NULL)
            ::postbus._commit_notes;
    END IF;
    FOREACH u IN ARRAY coalesce(p_unfinished, '{}') LOOP
        v_ended := postbus._commit_unfinished(u);
        v_fresh := v_fresh || v_ended.fresh;
        notes.paused := notes.paused || v_ended.paused;
    END LOOP;
    IF p_finished IS NOT NULL THEN
        IF cardinality(p_finished) = 1 THEN
            v_finished := postbus._finish_one(p_finished[1], v_is_hop IS TRUE);
        ELSE
            v_finished := postbus._finish(p_finished);
        END IF;
        v_fresh := v_fresh || v_finished.fresh;
        notes.paused := notes.paused || v_finished.paused;
        IF v_is_hop AND v_finished.accepted IS NOT NULL THEN
            c := postbus._hand_off(p_finished[1].messages[1], p_worker, v_handles, p_token, p_agents);
            IF c.id IS NULL THEN
                v_fresh := v_fresh || postbus._relay_batch(p_finished[1].messages, false);
            ELSE
                RETURN NEXT c;
                p_want := 0;
            END IF;
        END IF;
    END IF;

    IF p_want > 0 THEN
        v_now := postbus._clock();
        IF p_limited IS NULL THEN
            v_due := postbus._lock_due(v_handles, p_want, p_agents, p_since, p_after, v_now);
        END IF;
        IF cardinality(v_due) > 0 THEN
            RETURN QUERY SELECT * FROM postbus._start_runs(v_due, false, p_worker, p_token, v_now);
            GET DIAGNOSTICS v_taken = ROW_COUNT;
            p_want := p_want - v_taken;
        END IF;
        IF p_want = 0 THEN
            notes.swept_at := v_now;
        ELSIF v_taken IS DISTINCT FROM cardinality(v_due) OR postbus._has_timer(p_agents, v_now) THEN
            v_claim := postbus._claim(
                p_worker, v_handles, p_token, p_want, p_agents, p_since, p_limited, p_suspects, p_turns::jsonb);
            notes.turns := v_claim.turns;
            notes.next_in := v_claim.next_in;
            RETURN QUERY SELECT * FROM unnest(v_claim.claimed);
        END IF;
    END IF;
    IF v_fresh IS NOT NULL AND (v_fresh = v_due AND v_taken = cardinality(v_due)) IS NOT TRUE THEN
        PERFORM postbus._notify_unclaimed(v_fresh);
    END IF;
    c := NULL;
    c.notes := notes;
    RETURN NEXT c;
END $$;
