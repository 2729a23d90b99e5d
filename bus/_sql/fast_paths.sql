-- Short paths.

-- As _relay_batch, for one message that no intervention dropped.
CREATE FUNCTION postbus._relay_one(one postbus._message, p_notify boolean) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz;
    v_due_at timestamptz;
    v_position bigint;
    v_routes postbus._route[];
    route postbus._route;
    v_id bigint;
    v_ready bigint[];
    v_key text;
    v_agents text[];                        -- with v_keys, the first instance of each agent
    v_keys text[];
    v_fans_out boolean;
    v_counts boolean;
    v_called boolean;                       -- an assignment calls a function at less cost than PERFORM
BEGIN
    v_now := postbus._now();
    v_due_at := v_now + make_interval(secs => one.delay);
    INSERT INTO postbus.outbox (
        message_id, task_id, topic, key, type, payload, recipient, priority, sender, sender_key,
        caused_by, depth, after_timeout, wants_reply, trace, published_at, due_at)
    VALUES (one.message_id, one.task_id, one.topic, one.key, one.type, one.payload, one.recipient,
        coalesce(one.priority, 0), one.sender, one.sender_key, one.caused_by, coalesce(one.depth, 0),
        one.after_timeout IS TRUE, one.wants_reply IS TRUE, one.trace, v_now, v_due_at)
    ON CONFLICT DO NOTHING RETURNING position INTO v_position;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF one.recipient IS NULL THEN
        v_routes := array(SELECT r::postbus._route FROM postbus._routes(one.type, one.topic, NULL) r);
    ELSE
        SELECT ARRAY[(name, per, NULL, true)::postbus._route] INTO v_routes FROM postbus._agents
        WHERE name = one.recipient AND (one.type = ANY (types) OR '*' = ANY (types));
    END IF;

    FOREACH route IN ARRAY coalesce(v_routes, '{}') LOOP
        v_key := postbus._instance(route.per, route.instance, one.key, one.task_id);
        CONTINUE WHEN postbus._is_own_publish(
            route.agent, route.per, v_key, one.message_id, one.task_id, one.recipient, one.sender, one.sender_key);
        v_counts := route.counts OR v_counts IS TRUE;
        IF route.agent = ANY (v_agents) THEN
            v_fans_out := v_key <> v_keys[array_position(v_agents, route.agent)];
            EXIT WHEN v_fans_out;
            CONTINUE;
        END IF;
        v_agents := v_agents || route.agent;
        v_keys := v_keys || v_key;
        INSERT INTO postbus._deliveries (
            message_id, task_id, agent, key, type, mailbox, priority, after_timeout, wants_reply,
            queued_at, due_at, run_at, state)
        VALUES (one.message_id, one.task_id, route.agent, v_key, one.type,
            CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, v_key) END, coalesce(one.priority, 0),
            one.after_timeout IS TRUE, one.wants_reply IS TRUE, v_now, v_due_at, coalesce(v_due_at, v_now), 'ready')
        RETURNING id INTO v_id;
        v_ready := v_ready || v_id;
    END LOOP;

    IF v_fans_out THEN
        -- Subscriptions may name any number of instances, so the rest go in one statement.
        WITH owed AS (
            SELECT * FROM postbus._recipients(
                one.message_id, one.type, one.topic, one.key, one.task_id, one.recipient, one.sender, one.sender_key)
        ), delivered AS (
            INSERT INTO postbus._deliveries (
                message_id, task_id, agent, key, type, mailbox, priority, after_timeout, wants_reply,
                queued_at, due_at, run_at, state)
            SELECT one.message_id, one.task_id, agent, key, one.type, mailbox, coalesce(one.priority, 0),
                one.after_timeout IS TRUE, one.wants_reply IS TRUE, v_now, v_due_at, coalesce(v_due_at, v_now), 'ready'
            FROM owed WHERE key IS DISTINCT FROM v_keys[array_position(v_agents, agent)]
            RETURNING id
        )
        SELECT v_ready || array(SELECT id FROM delivered), v_counts OR EXISTS (SELECT FROM owed WHERE counts)
        INTO v_ready, v_counts;
        PERFORM postbus._notify(agent, count(*))
        FROM postbus._deliveries WHERE p_notify AND id = ANY (v_ready) GROUP BY agent;
    ELSIF p_notify THEN
        FOREACH route.agent IN ARRAY coalesce(v_agents, '{}') LOOP
            v_called := postbus._notify(route.agent, 1) IS NULL;
        END LOOP;
    END IF;
    IF v_counts IS NOT TRUE AND one.sender IS DISTINCT FROM 'postbus' THEN
        INSERT INTO postbus._unrouted (position, message_id, topic, type, overheard)
        VALUES (v_position, one.message_id, one.topic, one.type, v_ready IS NOT NULL);
    END IF;
    IF postbus._opens_task(one.message_id, one.task_id, one.sender) THEN
        PERFORM postbus._open_tasks(ARRAY[one], v_now);
    END IF;
    RETURN v_ready;
END $$;

CREATE FUNCTION postbus._plain(id text, type text, topic text, key text, payload text) RETURNS postbus._message
LANGUAGE sql IMMUTABLE AS $$
    SELECT (id, NULL, topic, key, type, payload,
        NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::postbus._message
$$;

CREATE FUNCTION postbus._publish_plain_one(p_type text, p_topic text, p_id text, p_key text, p_payload text)
RETURNS void LANGUAGE plpgsql SET lock_timeout = '50ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_routes postbus._route[] := array(SELECT r::postbus._route FROM postbus._routes(p_type, p_topic, NULL) r);
    route postbus._route;
    v_is_plain boolean;
    v_served text[];
    v_called boolean;
BEGIN
    FOREACH route IN ARRAY v_routes LOOP
        v_is_plain := route.instance IS NULL AND (route.counts OR v_is_plain) AND v_is_plain IS NOT FALSE;
    END LOOP;
    IF v_is_plain IS NOT TRUE THEN
        PERFORM postbus._relay_one(postbus._plain(p_id, p_type, p_topic, p_key, p_payload), true);
        RETURN;
    END IF;

    INSERT INTO postbus.outbox (
        message_id, key, payload, topic, type, published_at, priority, depth, after_timeout, wants_reply)
    VALUES (p_id, p_key, p_payload, p_topic, p_type, v_now, 0, 0, false, false);
    FOREACH route IN ARRAY v_routes LOOP
        CONTINUE WHEN route.agent = ANY (v_served);
        v_served := v_served || route.agent;
        INSERT INTO postbus._deliveries (
            message_id, key, agent, type, mailbox, queued_at, run_at, state, priority, after_timeout, wants_reply)
        VALUES (p_id, p_key, route.agent, p_type,
            CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, p_key) END,
            v_now, v_now, 'ready', 0, false, false);
        v_called := postbus._notify(route.agent, 1) IS NULL;
    END LOOP;
END $$;

CREATE FUNCTION postbus._publish_plain_batch(p_type text, p_topic text, p_ids text[], p_keys text[], p_payloads text[])
RETURNS void LANGUAGE plpgsql SET lock_timeout = '50ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_routes postbus._route[] := array(SELECT r::postbus._route FROM postbus._routes(p_type, p_topic, NULL) r);
    route postbus._route;
    v_is_plain boolean;
    v_served text[];
    v_ready bigint;
BEGIN
    FOREACH route IN ARRAY v_routes LOOP
        v_is_plain := route.instance IS NULL AND (route.counts OR v_is_plain) AND v_is_plain IS NOT FALSE;
    END LOOP;
    IF v_is_plain IS NOT TRUE THEN
        PERFORM postbus._relay_batch(array(
            SELECT postbus._plain(id, p_type, p_topic, key, payload)
            FROM unnest(p_ids, p_keys, p_payloads) m (id, key, payload)), true);
        RETURN;
    END IF;

    INSERT INTO postbus.outbox (
        message_id, key, payload, topic, type, published_at, priority, depth, after_timeout, wants_reply)
    SELECT unnest(p_ids), unnest(p_keys), unnest(p_payloads), p_topic, p_type, v_now, 0, 0, false, false;
    FOREACH route IN ARRAY v_routes LOOP
        CONTINUE WHEN route.agent = ANY (v_served);
        v_served := v_served || route.agent;
        IF route.per IS NULL THEN
            INSERT INTO postbus._deliveries (
                message_id, key, agent, type, queued_at, run_at, state, priority, after_timeout, wants_reply)
            SELECT unnest(p_ids), unnest(p_keys), route.agent, p_type, v_now, v_now, 'ready', 0, false, false;
            v_ready := cardinality(p_ids);
        ELSE
            -- A mailbox's later rows start parked: whoever ends the first one wakes the next.
            WITH delivered AS (
                INSERT INTO postbus._deliveries (
                    message_id, key, agent, type, mailbox, queued_at, run_at, state, priority, after_timeout, wants_reply)
                SELECT id, key, route.agent, p_type, postbus._mailbox(route.agent, key), v_now, v_now,
                    CASE row_number() OVER (PARTITION BY key COLLATE "C" ORDER BY place)
                        WHEN 1 THEN 'ready' ELSE 'parked' END,
                    0, false, false
                FROM unnest(p_ids, p_keys) WITH ORDINALITY m (id, key, place) ORDER BY place
                RETURNING state
            )
            SELECT count(*) INTO v_ready FROM delivered WHERE state = 'ready';
        END IF;
        PERFORM postbus._notify(route.agent, v_ready);
    END LOOP;
END $$;

-- With p_keeps_messages it only counts them, and the caller must store them if the run is accepted.
CREATE FUNCTION postbus._finish_one(
    one postbus._finished, p_keeps_messages boolean, OUT accepted bigint[], OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_dead_end boolean;
    m postbus._message;
    ended record;
    d postbus._deliveries;
BEGIN
    DELETE FROM postbus._deliveries g WHERE id = one.id AND token = one.token AND NOT stale
        AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.after_timeout)))
    RETURNING message_id, task_id, agent, key, attempts, started_at, worker, wants_reply,
        mailbox IS NOT NULL AND EXISTS (
            SELECT FROM postbus._deliveries WHERE mailbox = g.mailbox AND state = 'parked' OFFSET 0) AS has_parked
    INTO ended;
    IF NOT FOUND THEN
        -- What is ours but was refused goes back, to run on the new state or to be withdrawn.
        FOR d IN SELECT * FROM postbus._deliveries WHERE id = one.id AND token = one.token FOR UPDATE LOOP
            fresh := postbus._end_unfinished(d, 'release', 0, NULL, NULL);
        END LOOP;
        RETURN;
    END IF;
    accepted := ARRAY[one.id];
    INSERT INTO postbus.inbox (
        delivery_id, started_at, handled_at, ordinal, attempts, message_id, agent, key, task_id, worker,
        reply, reply_type, reply_dropped)
    VALUES (one.id, ended.started_at, v_now, one.ordinal, ended.attempts + 1, ended.message_id, ended.agent,
        ended.key, ended.task_id, ended.worker, one.reply, one.reply_type, one.reply_dropped);
    IF one.ordinal IS NOT NULL THEN
        INSERT INTO postbus._states AS old (updated_at, ordinal, agent, key, state)
        VALUES (v_now, one.ordinal, ended.agent, ended.key, one.state)
        ON CONFLICT (agent, key) DO UPDATE SET ordinal = excluded.ordinal, state = coalesce(excluded.state, old.state),
            updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END;
    END IF;
    IF ended.has_parked THEN
        fresh := postbus._wake_heads(ARRAY[ended.agent], ARRAY[ended.key]);
    END IF;
    IF cardinality(one.messages) > 0 AND NOT p_keeps_messages THEN
        fresh := fresh || postbus._relay_batch(one.messages, false);
    END IF;
    IF ended.wants_reply THEN
        PERFORM postbus._announce_answers(ARRAY[ended.message_id]);
    END IF;
    IF ended.task_id IS NOT NULL OR one.tokens IS NOT NULL OR one.cost IS NOT NULL THEN
        FOREACH m IN ARRAY coalesce(one.messages, '{}') LOOP
            v_dead_end := (m.task_id = ended.task_id) IS NOT TRUE;
            EXIT WHEN NOT v_dead_end;
        END LOOP;
        paused := postbus._apply_effects(ARRAY[(ended.task_id, ended.agent, one.outcome, one.result,
            cardinality(one.messages), one.tokens, one.cost, v_dead_end IS NOT FALSE)::postbus._task_effect]);
    END IF;
END $$;

-- As _finish, for runs that leave nothing but an inbox row: they have no mailbox, task, reply or messages. The ids and
-- tokens are all that a worker need send of them.
CREATE FUNCTION postbus._finish_plain(p_worker text, p_ids bigint[], p_tokens bigint[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '200ms' SET enable_nestloop = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._now();
BEGIN
    -- By this lock an eviction finds the transaction, should it be left open.
    PERFORM pg_advisory_xact_lock_shared(hashtext('postbus.worker'), hashtext(p_worker));
    WITH done AS (
        DELETE FROM postbus._deliveries USING unnest(p_tokens) p (ours) WHERE id = ANY (p_ids) AND token = ours
        RETURNING id, started_at, attempts, message_id, agent, key, worker
    )
    INSERT INTO postbus.inbox (delivery_id, started_at, handled_at, attempts, message_id, agent, key, worker)
    SELECT id, started_at, v_now, attempts + 1, message_id, agent, key, worker FROM done;
END $$;

-- Stores a handler's message with its delivery already claimed, if a claim would have taken just that: it has one
-- recipient, which the worker hosts, with an empty mailbox, and nothing else is due for the worker now or soon. Otherwise
-- it stores nothing, and returns null. The message has no delay or priority, opens no task, and was not dropped.
CREATE FUNCTION postbus._hand_off(m postbus._message, p_worker text, p_handles jsonb, p_token bigint, p_agents text[])
RETURNS postbus._turn_row LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_routes postbus._route[];
    route postbus._route;
    v_key text;
    v_mailbox integer;
    v_id bigint;
    v_is_busy boolean;
    v_ordinal bigint;
    v_state text;
    v_is_large boolean;
BEGIN
    IF m.recipient IS NULL THEN
        v_routes := array(
            SELECT r::postbus._route FROM postbus._routes(m.type, m.topic, NULL) r
            WHERE NOT postbus._is_own_publish(agent, per, postbus._instance(per, instance, m.key, m.task_id),
                m.message_id, m.task_id, NULL, m.sender, m.sender_key)
            LIMIT 2);
        route := CASE cardinality(v_routes) WHEN 1 THEN v_routes[1] END;
    ELSE
        SELECT name, per, NULL, true INTO route FROM postbus._agents
        WHERE name = m.recipient AND (m.type = ANY (types) OR '*' = ANY (types));
    END IF;
    IF (route.counts AND route.agent = ANY (p_agents) AND p_handles -> route.agent ?| ARRAY[m.type, '*']) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    v_key := postbus._instance(route.per, route.instance, m.key, m.task_id);
    v_mailbox := CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, v_key) END;
    IF NOT pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), v_mailbox) THEN
        RETURN NULL;
    END IF;

    -- A new statement has a new snapshot, taken with the mailbox's lock held.
    SELECT EXISTS (SELECT FROM postbus._deliveries WHERE priority <> 0 AND state IN ('ready', 'waiting'))
        OR EXISTS (
            SELECT FROM postbus._deliveries WHERE agent = ANY (p_agents) AND priority = 0
                AND state IN ('ready', 'waiting') AND run_at < v_now + interval '2s')
        OR EXISTS (SELECT FROM postbus._deliveries WHERE agent = route.agent AND key = v_key AND held)
        OR EXISTS (
            SELECT FROM postbus._deliveries WHERE agent = route.agent AND key = v_key
                AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked'))
    INTO v_is_busy;
    IF v_is_busy THEN
        RETURN NULL;
    ELSIF m.task_id IS NOT NULL THEN
        SELECT true INTO v_is_busy FROM postbus._tasks t WHERE task_id = m.task_id AND postbus._bars_claims(t, v_now);
        IF FOUND THEN
            RETURN NULL;
        END IF;
    END IF;

    INSERT INTO postbus.outbox (
        message_id, task_id, topic, key, type, payload, recipient, priority, sender, sender_key,
        caused_by, depth, after_timeout, wants_reply, trace, published_at)
    VALUES (m.message_id, m.task_id, m.topic, m.key, m.type, m.payload, m.recipient, 0, m.sender, m.sender_key,
        m.caused_by, coalesce(m.depth, 0), m.after_timeout IS TRUE, m.wants_reply IS TRUE, m.trace, v_now)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    INSERT INTO postbus._deliveries (
        message_id, task_id, agent, key, type, mailbox, priority, after_timeout, wants_reply,
        queued_at, run_at, started_at, state, worker, token, held, runs)
    VALUES (m.message_id, m.task_id, route.agent, v_key, m.type, v_mailbox, 0, m.after_timeout IS TRUE, m.wants_reply IS TRUE,
        v_now, v_now, v_now, 'running', p_worker, p_token, v_mailbox IS NOT NULL, 1)
    RETURNING id INTO v_id;
    IF v_mailbox IS NOT NULL THEN
        SELECT ordinal, CASE WHEN octet_length(state) <= 4096 THEN state END, octet_length(state) > 4096
        INTO v_ordinal, v_state, v_is_large FROM postbus._states WHERE agent = route.agent AND key = v_key;
    END IF;
    RETURN (v_id, p_token, v_mailbox, route.agent, v_key, m.type, m.message_id, m.task_id, 0, 1, 0, 0,
        m.wants_reply IS TRUE, m.after_timeout IS TRUE, m.topic, m.key, m.sender, coalesce(m.depth, 0),
        CASE WHEN octet_length(m.payload) <= 4096 THEN m.payload END, v_ordinal, v_state, v_is_large, v_now, m.trace,
        NULL)::postbus._turn_row;
END $$;
