-- Short paths. Starting a statement costs Postgres more than one message does, and a message should not pay for
-- features that it does not use. Each path here gains at least 15% on a benchmark row (docs/performance.md), and
-- tests/sql/test_fast_paths.py holds it equal to its general path in delivery.sql. Those with no planner settings run
-- under their callers'.

-- As _publish_batch, for plain messages of one type and topic: those with a key and a payload, and nothing else. Their
-- ids must be new, as a duplicate raises. What is unrouted, or meets a subscription that names an instance, is relayed.
CREATE FUNCTION postbus._publish_plain_messages(
    p_type text, p_topic text, p_ids text[], p_keys text[], p_payloads text[]
) RETURNS void LANGUAGE plpgsql SET lock_timeout = '50ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_routes postbus._route[] := array(SELECT r::postbus._route FROM postbus._routes(p_type, p_topic, NULL) r);
    route postbus._route;
    v_is_plain boolean;
    v_positions bigint[];
    v_served text[];
    v_parked boolean[];
    v_called boolean;                       -- an assignment calls a function at less cost than PERFORM
BEGIN
    FOREACH route IN ARRAY v_routes LOOP
        v_is_plain := route.instance IS NULL AND (route.counts OR v_is_plain) AND v_is_plain IS NOT FALSE;
    END LOOP;
    IF v_is_plain IS NOT TRUE THEN
        PERFORM postbus._relay_batch(array(
            SELECT json_populate_record(NULL::postbus._outgoing, json_build_object(
                'message_id', id, 'type', p_type, 'topic', p_topic, 'key', key, 'payload', payload))
            FROM unnest(p_ids, p_keys, p_payloads) m (id, key, payload)), true);
        RETURN;
    END IF;

    WITH stored AS (
        INSERT INTO postbus.outbox (
            message_id, key, payload, topic, type, published_at, priority, depth, after_end, wants_reply, untyped,
            unchecked)
        SELECT unnest(p_ids), unnest(p_keys), unnest(p_payloads), p_topic, p_type, v_now, 0, 0, false, false, false,
            'publish'
        RETURNING position
    )
    SELECT array(SELECT position FROM stored) INTO v_positions;
    FOREACH route IN ARRAY v_routes LOOP
        CONTINUE WHEN route.agent = ANY (v_served);
        v_served := v_served || route.agent;
        -- A mailbox's later rows start parked: whoever ends the first one wakes the next.
        v_parked := NULL;
        IF route.per IS NOT NULL AND cardinality(p_ids) > 1 THEN
            v_parked := array(SELECT row_number() OVER (PARTITION BY key COLLATE "C" ORDER BY place) > 1
                FROM unnest(p_keys) WITH ORDINALITY k (key, place) ORDER BY place);
        END IF;
        INSERT INTO postbus._deliveries (
            message_id, key, place, agent, type, mailbox, queued_at, run_at, state, priority, after_end,
            wants_reply)
        SELECT id, key, place, route.agent, p_type,
            CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, '', key) END,
            v_now, v_now, CASE WHEN is_parked THEN 'parked' ELSE 'ready' END, 0, false, false
        FROM (SELECT unnest(p_ids), unnest(p_keys), unnest(v_positions), unnest(v_parked))
            m (id, key, place, is_parked);
        v_called := postbus._notify(
            route.agent, coalesce(cardinality(array_remove(v_parked, true)), cardinality(p_ids))) IS NULL;
    END LOOP;
END $$;

-- An agent instance that a message is owed to.
CREATE TYPE postbus._recipient AS (agent text, tenant text, key text, mailbox integer);

-- As _recipients, for a message that _relay_one can store. Null for any other: one that was dropped, is unrouted, or
-- goes to several instances of an agent.
CREATE FUNCTION postbus._simple_recipients(m postbus._outgoing) RETURNS postbus._recipient[] LANGUAGE plpgsql AS $$
DECLARE
    v_routes postbus._route[];
    route postbus._route;
    v_tenant text := m.tenant;
    v_key text;
    v_agents text[];
    v_found postbus._recipient[];
    v_counts boolean;
BEGIN
    IF m.dropped IS NOT NULL THEN
        RETURN NULL;
    ELSIF m.recipient IS NULL THEN
        v_routes := array(SELECT r::postbus._route FROM postbus._routes(m.type, m.topic, NULL) r);
    ELSE
        SELECT ARRAY[(name, per, NULL, true)::postbus._route] INTO v_routes
        FROM postbus._agent_for(m.recipient, m.type);
    END IF;
    IF v_tenant IS NULL THEN
        v_tenant := postbus._tenant_of(NULL, m.message_id, m.task_id, m.caused_by);
    END IF;
    FOREACH route IN ARRAY coalesce(v_routes, '{}') LOOP
        v_key := postbus._instance(route.per, route.instance, m.key, m.task_id);
        CONTINUE WHEN postbus._is_own_publish(
            route.agent, route.per, v_key, m.message_id, m.task_id, m.recipient, m.sender, m.sender_key);
        v_counts := v_counts OR route.counts;
        IF (route.agent = ANY (v_agents)) IS NOT TRUE THEN
            v_agents := v_agents || route.agent;
            v_found := v_found || (route.agent, v_tenant, v_key,
                CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, v_tenant, v_key) END
            )::postbus._recipient;
        ELSIF v_key <> v_found[array_position(v_agents, route.agent)].key THEN
            RETURN NULL;
        END IF;
    END LOOP;
    RETURN CASE WHEN v_counts THEN v_found END;
END $$;

-- As _relay_batch, for one message. With p_worker its delivery is stored as _start_runs would leave it.
CREATE FUNCTION postbus._relay_one(
    m postbus._outgoing, p_recipients postbus._recipient[], p_notify boolean, p_worker text, p_token bigint
) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_due_at timestamptz := v_now + make_interval(secs => m.delay);
    r postbus._recipient;
    v_position bigint;
    v_id bigint;
    v_ids bigint[];
    v_called boolean;
BEGIN
    INSERT INTO postbus.outbox (
        message_id, task_id, topic, key, type, payload, recipient, priority, sender, sender_key,
        caused_by, depth, after_end, wants_reply, trace, published_at, due_at, untyped, origin, unchecked, tenant)
    VALUES (m.message_id, m.task_id, m.topic, m.key, m.type, m.payload, m.recipient, coalesce(m.priority, 0), m.sender,
        m.sender_key, m.caused_by, coalesce(m.depth, 0), m.after_end IS TRUE, m.wants_reply IS TRUE, m.trace,
        v_now, v_due_at, m.settings::json -> 'untyped' IS NOT NULL, m.settings::json ->> 'origin',
        postbus._unchecked(m.settings, m.sender, m.recipient), p_recipients[1].tenant)
    ON CONFLICT DO NOTHING RETURNING position INTO v_position;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    FOREACH r IN ARRAY p_recipients LOOP
        INSERT INTO postbus._deliveries (
            message_id, task_id, agent, tenant, key, type, mailbox, priority, after_end, wants_reply,
            place, queued_at, due_at, run_at, state, worker, token, held, runs, started_at)
        VALUES (m.message_id, m.task_id, r.agent, r.tenant, r.key, m.type, r.mailbox, coalesce(m.priority, 0),
            m.after_end IS TRUE, m.wants_reply IS TRUE, v_position, v_now, v_due_at, coalesce(v_due_at, v_now),
            CASE WHEN p_worker IS NULL THEN 'ready' ELSE 'running' END, p_worker, p_token,
            p_worker IS NOT NULL AND r.mailbox IS NOT NULL, (p_worker IS NOT NULL)::integer,
            CASE WHEN p_worker IS NOT NULL THEN v_now END)
        RETURNING id INTO v_id;             -- a publisher's role may read few other columns
        v_ids := v_ids || v_id;
        IF p_notify THEN
            v_called := postbus._notify(r.agent, 1) IS NULL;
        END IF;
    END LOOP;
    IF postbus._opens_task(m.message_id, m.task_id, m.sender) THEN
        PERFORM postbus._open_tasks(ARRAY[m], v_now);
    END IF;
    RETURN v_ids;
END $$;

-- As _finish, for a run that is alone in its exchange. With p_keeps_messages its messages are only counted, and the
-- caller must store them if the run is accepted.
CREATE FUNCTION postbus._finish_one(
    one postbus._finished, p_keeps_messages boolean, OUT accepted bigint[], OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_dead_end boolean;
    v_failed_with text[];
    v_spent postbus._usage[];
    m postbus._outgoing;
    ended record;
BEGIN
    DELETE FROM postbus._deliveries g WHERE id = one.id AND token = one.token AND NOT stale
        AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.after_end)))
    RETURNING message_id, task_id, agent, tenant, key, attempts, started_at, worker, wants_reply,
        mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._parked_in(g.mailbox)) AS has_parked
    INTO ended;
    IF NOT FOUND THEN
        fresh := (postbus._finish(ARRAY[one])).fresh;   -- which refuses the run too, and hands it back
        RETURN;
    END IF;
    accepted := ARRAY[one.id];
    INSERT INTO postbus.inbox (
        delivery_id, started_at, handled_at, ordinal, attempts, message_id, agent, key, task_id, worker,
        reply, reply_type, reply_dropped, tenant)
    VALUES (one.id, ended.started_at, v_now, one.ordinal, ended.attempts + 1, ended.message_id, ended.agent,
        ended.key, ended.task_id, ended.worker, one.reply, one.reply_type, one.reply_dropped, ended.tenant);
    IF one.ordinal IS NOT NULL THEN
        INSERT INTO postbus._states AS old (updated_at, ordinal, agent, tenant, key, state)
        VALUES (v_now, one.ordinal, ended.agent, ended.tenant, ended.key, one.state)
        ON CONFLICT (agent, tenant, key) DO UPDATE SET
            ordinal = excluded.ordinal, state = coalesce(excluded.state, old.state),
            updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END;
    END IF;
    IF one.charges IS NOT NULL THEN
        v_spent := postbus._store_charges(
            ARRAY[(ended.tenant, ended.task_id, ended.agent, ended.key, ended.started_at, one.charges)::postbus._bill]);
    END IF;
    IF ended.has_parked THEN
        fresh := postbus._wake_heads(ARRAY[ended.agent], ARRAY[ended.tenant], ARRAY[ended.key]);
    END IF;
    IF cardinality(one.messages) > 0 AND NOT p_keeps_messages THEN
        fresh := fresh || postbus._relay_batch(one.messages, false);
    END IF;
    IF ended.wants_reply THEN
        PERFORM postbus._announce_answers(ARRAY[ended.message_id]);
    END IF;
    IF ended.task_id IS NOT NULL THEN
        FOREACH m IN ARRAY coalesce(one.messages, '{}') LOOP
            v_dead_end := (m.task_id = ended.task_id AND m.delay IS NULL) IS NOT TRUE;
            EXIT WHEN NOT v_dead_end;
        END LOOP;
        IF one.outcome = 'failed' THEN
            v_failed_with := array(SELECT message_id FROM unnest(one.messages));
        END IF;
        paused := postbus._apply_effects(ARRAY[(ended.task_id, one.outcome, one.result, cardinality(one.messages),
            v_dead_end IS NOT FALSE OR ended.message_id ^@ 'postbus.undo:', v_failed_with)::postbus._task_effect], v_spent);
    END IF;
END $$;

-- Stores a handler's only message with its delivery already claimed, if a claim would have taken just that: it has one
-- recipient, which the worker hosts, with an empty mailbox, and nothing else is due for the worker now or soon.
-- Otherwise it stores nothing, and the id that it returns is null.
-- The worker hosts no agent with limits.
CREATE FUNCTION postbus._hand_off(m postbus._outgoing, p_worker text, p_handles jsonb, p_token bigint, p_agents text[])
RETURNS postbus._claimed LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_recipients postbus._recipient[];
    r postbus._recipient;
    v_is_barred boolean;
    v_ids bigint[];
    c postbus._claimed;
BEGIN
    IF m.delay IS NOT NULL OR m.priority <> 0 OR postbus._opens_task(m.message_id, m.task_id, m.sender) THEN
        RETURN NULL;
    END IF;
    v_recipients := postbus._simple_recipients(m);
    r := v_recipients[1];
    IF (cardinality(v_recipients) = 1 AND r.agent = ANY (p_agents) AND p_handles -> r.agent ?| ARRAY[m.type, '*'])
        IS NOT TRUE
    THEN
        RETURN NULL;
    ELSIF NOT pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), r.mailbox) THEN
        RETURN NULL;
    END IF;

    -- A new statement has a new snapshot, taken with the mailbox's lock held.
    SELECT EXISTS (SELECT FROM postbus._unusual)
        OR EXISTS (SELECT FROM postbus._claimable
            WHERE agent = ANY (p_agents) AND priority = 0 AND lane = 0 AND run_at < v_now + interval '2s')
        OR EXISTS (SELECT FROM postbus._deliveries WHERE agent = r.agent AND tenant = r.tenant AND key = r.key AND held)
        OR EXISTS (SELECT FROM postbus._mailbox_queue(r.agent, r.tenant, r.key))
        OR r.mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._missed_mail(r.agent))
    INTO v_is_barred;
    IF m.task_id IS NOT NULL AND NOT v_is_barred THEN
        SELECT postbus._bars_claims(t, v_now) INTO v_is_barred FROM postbus._tasks t WHERE task_id = m.task_id;
    END IF;
    IF r.tenant <> '' AND NOT v_is_barred THEN
        v_is_barred := EXISTS (SELECT FROM postbus._barred_tenants WHERE tenant = r.tenant);
    END IF;
    IF v_is_barred THEN
        RETURN NULL;
    END IF;
    v_ids := postbus._relay_one(m, v_recipients, false, p_worker, p_token);
    SELECT claim.* INTO c FROM postbus._deliveries d LEFT JOIN postbus._states s
        ON r.mailbox IS NOT NULL AND s.agent = r.agent AND s.tenant = r.tenant AND s.key = r.key,
        postbus._as_claimed(d, m.topic, m.key, m.sender, m.depth, m.trace, m.payload,
            m.settings::json -> 'untyped' IS NOT NULL, postbus._unchecked(m.settings, m.sender, m.recipient),
            s.ordinal, s.state) claim
    WHERE d.id = v_ids[1];
    RETURN c;
END $$;

-- As _claim, in three parts, for the deliveries that may simply start, which are most. _claim deals with the rest:
-- priorities, tenants, limits, timers, halted tasks, repeated crashes, missed mail, and rows that are not the head of
-- their mailbox.
--
-- Locks due rows, and returns their ids, with a null for each whose mailbox is locked. Null if priorities or
-- lanes are in use.
--   p_after  per agent, the last id already claimed among the rows that are due at p_since
CREATE FUNCTION postbus._lock_due(
    p_handles jsonb, p_want integer, p_agents text[], p_since timestamptz[], p_after bigint[], p_now timestamptz
) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM postbus._unusual ORDER BY priority LIMIT 1;
    IF FOUND THEN
        RETURN NULL;
    END IF;
    RETURN array(
        SELECT CASE WHEN mailbox IS NULL OR pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), mailbox) THEN id END
        FROM unnest(p_agents) WITH ORDINALITY a (name, place), LATERAL (
            SELECT id, mailbox FROM postbus._claimable
            WHERE agent = a.name AND priority = 0 AND lane = 0 AND run_at <= p_now
                AND (run_at, id) > (coalesce(p_since[place], '-infinity'), coalesce(p_after[place], 0))
                AND (p_handles -> a.name ? type OR p_handles -> a.name ? '*')
            ORDER BY run_at, id LIMIT p_want FOR UPDATE SKIP LOCKED) due
        LIMIT p_want);
END $$;

-- Has a row if the locked delivery's task and mailbox let it start. Call it in a later statement than _lock_due, whose
-- snapshot is then taken with the mailbox's lock held.
CREATE FUNCTION postbus._may_start(d postbus._deliveries, p_now timestamptz) RETURNS SETOF boolean
LANGUAGE sql STABLE AS $$
    SELECT true
    WHERE (d.task_id IS NULL OR NOT EXISTS (
            SELECT FROM postbus._tasks t WHERE t.task_id = d.task_id AND postbus._bars_claims(t, p_now) OFFSET 0))
        AND (d.mailbox IS NULL OR d.held OR NOT EXISTS (
            SELECT FROM postbus._deliveries h
            WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND h.held OFFSET 0
        ) AND (
            -- The first look is made once for a whole statement.
            (SELECT true FROM postbus._unrouted WHERE NOT checked ORDER BY routing_version LIMIT 1) IS NULL
            OR NOT EXISTS (SELECT FROM postbus._missed_mail(d.agent))
        ) AND (
            SELECT other.place > d.place AND postbus._is_head(d.id, d.agent, d.tenant, d.key, p_now)
            FROM postbus._deliveries other
            WHERE other.agent = d.agent AND other.tenant = d.tenant AND other.key = d.key AND other.id <> d.id
                AND other.mailbox IS NOT NULL AND NOT other.held AND other.state IN ('ready', 'parked')
            ORDER BY other.due_at NULLS FIRST, other.place LIMIT 1
        ) IS NOT FALSE)
$$;

-- Whether a delivery will be due soon. A worker looks again within a second, so a later one need not be found yet.
CREATE FUNCTION postbus._has_timer(p_agents text[], p_now timestamptz) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM FROM postbus._claimable
    WHERE agent = ANY (p_agents) AND priority = 0 AND lane = 0 AND run_at > p_now AND run_at < p_now + interval '2s'
    ORDER BY agent, priority, lane, run_at LIMIT 1;
    RETURN FOUND;
END $$;
