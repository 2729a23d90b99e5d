-- Publishing. The relay is part of the publishing statement, so it cannot lag or skip a late commit.

CREATE TYPE postbus._message AS (
    message_id text, task_id text, topic text, key text, type text, payload text,
    recipient text, delay float8, priority smallint,
    sender text, sender_key text, caused_by text, depth integer, aftermath boolean, wants_reply boolean,
    task_settings text,                     -- JSON: the deadline and budget of the task that it starts
    trace text, dropped text
);

CREATE FUNCTION postbus._mailbox(agent text, key text) RETURNS integer LANGUAGE sql IMMUTABLE
AS $$ SELECT hashtext(agent || '/' || key) $$;

-- The agent instances that a message is owed to. `counts` is false where only a bare * matched.
CREATE FUNCTION postbus._recipients(
    p_id text, p_type text, p_topic text, p_key text, p_task_id text, p_recipient text, p_sender text, p_sender_key text
) RETURNS TABLE (agent text, key text, mailbox integer, counts boolean) LANGUAGE sql STABLE AS $$
    SELECT s.agent, a.key, CASE WHEN a.per IS NOT NULL THEN postbus._mailbox(s.agent, a.key) END, bool_or(s.counts)
    FROM (
        SELECT p_recipient COLLATE "C" AS agent, NULL AS key, true AS counts WHERE p_recipient IS NOT NULL
        UNION ALL
        SELECT agent, key, true FROM postbus._subscriptions
        WHERE p_recipient IS NULL AND topic = p_topic AND coalesce(type, p_type) = p_type
        UNION ALL
        SELECT agent, key, prefix <> '' FROM postbus._subscriptions
        WHERE p_recipient IS NULL AND prefix <= p_topic AND starts_with(p_topic, prefix)
            AND coalesce(type, p_type) = p_type
    ) s CROSS JOIN LATERAL (
        SELECT per, CASE per WHEN 'key' THEN coalesce(s.key, p_key)
                             WHEN 'task' THEN coalesce(s.key, p_task_id, p_key) ELSE p_key END AS key
        FROM postbus._agents WHERE name = s.agent AND (p_type = ANY (types) OR '*' = ANY (types)) LIMIT 1
    ) a
    -- A publish skips the mailbox that it came from. A send, or a task's first message, does not.
    WHERE (s.agent = p_sender AND a.key = p_sender_key AND a.per IS NOT NULL AND p_recipient IS NULL
        AND p_id IS DISTINCT FROM 'postbus.start:' || p_task_id) IS NOT TRUE
    GROUP BY s.agent, a.key, a.per
$$;

-- Records dropped messages as withdrawn from those who would have got them, or else from '*'.
CREATE FUNCTION postbus._record_drops(p_message_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH recorded AS (
        INSERT INTO postbus._withdrawn (delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason)
        SELECT -m.position, m.published_at, 0, m.message_id, coalesce(r.agent, m.recipient, '*'),
            coalesce(r.key, m.key), m.task_id, m.dropped
        FROM postbus.outbox m LEFT JOIN LATERAL
            postbus._recipients(m.message_id, m.type, m.topic, m.key, m.task_id, m.recipient, m.sender, m.sender_key)
            r ON true
        WHERE m.message_id = ANY (p_message_ids)
        RETURNING task_id
    )
    INSERT INTO postbus._stall_checks (task_id) SELECT DISTINCT task_id FROM recorded WHERE task_id IS NOT NULL;
END $$;

-- Stores the messages whose ids are new, with their deliveries. Returns the ready deliveries; with
-- p_notify it wakes their agents' workers itself.
CREATE FUNCTION postbus._relay(p_messages postbus._message[], p_notify boolean) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_ready bigint[];
    v_agents text[];
    v_agent text;
    v_opens_task boolean;
    v_dropped text[];
BEGIN
    WITH stored AS (
        INSERT INTO postbus.outbox (
            message_id, task_id, topic, key, type, payload, recipient, priority, sender, sender_key,
            caused_by, depth, aftermath, wants_reply, trace, dropped, published_at, due_at)
        SELECT message_id, task_id, topic, key, type, payload, recipient, coalesce(priority, 0), sender,
            sender_key, caused_by, coalesce(depth, 0), aftermath IS TRUE, wants_reply IS TRUE, trace, dropped,
            v_now, v_now + make_interval(secs => delay)
        FROM unnest(p_messages)
        ON CONFLICT DO NOTHING
        RETURNING position, message_id, task_id, topic, key, type, recipient, priority, sender, sender_key,
            aftermath, wants_reply, due_at, dropped
    ), routed AS (
        SELECT m.position, m.message_id, m.task_id, m.topic, m.type, m.priority, m.sender, m.aftermath,
            m.wants_reply, m.due_at, r.*
        FROM stored m LEFT JOIN LATERAL
            postbus._recipients(m.message_id, m.type, m.topic, m.key, m.task_id, m.recipient, m.sender, m.sender_key)
            r ON true
        WHERE m.dropped IS NULL
    ), delivered AS (
        -- A mailbox's later rows start parked: whoever ends the first one wakes the next.
        INSERT INTO postbus._deliveries (
            message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
            queued_at, due_at, run_at, state)
        SELECT message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
            v_now, due_at, coalesce(due_at, v_now),
            CASE WHEN mailbox IS NOT NULL AND due_at IS NULL
                AND row_number() OVER (PARTITION BY mailbox, agent, key, due_at ORDER BY position) > 1
                THEN 'parked' ELSE 'ready' END
        FROM routed WHERE agent IS NOT NULL ORDER BY position
        RETURNING id, agent, state
    ), unrouted AS (
        INSERT INTO postbus._unrouted (position, message_id, topic, type, overheard)
        SELECT position, message_id, topic, type, count(agent) > 0 FROM routed
        WHERE sender IS DISTINCT FROM 'postbus' AND EXISTS (SELECT FROM routed WHERE counts IS NOT TRUE)
        GROUP BY position, message_id, topic, type HAVING bool_or(counts) IS NOT TRUE
    )
    SELECT array_agg(id), array_agg(DISTINCT agent) FILTER (WHERE p_notify),
        EXISTS (SELECT FROM stored WHERE task_id IS NOT NULL AND (sender IS NULL OR message_id = 'postbus.start:' || task_id)),
        (SELECT array_agg(message_id) FROM stored WHERE dropped IS NOT NULL)
    INTO v_ready, v_agents, v_opens_task, v_dropped
    FROM delivered WHERE state = 'ready';

    IF v_dropped IS NOT NULL THEN
        PERFORM postbus._record_drops(v_dropped);
    END IF;
    IF v_opens_task THEN
        INSERT INTO postbus._tasks (task_id, key, created_at, deadline, max_messages, max_tokens, max_cost)
        SELECT m.task_id, m.key, v_now,
            coalesce((s ->> 'deadline_at')::timestamptz, v_now + make_interval(secs => (s ->> 'deadline')::float8)),
            (s ->> 'messages')::bigint, (s ->> 'tokens')::bigint, (s ->> 'cost')::numeric
        FROM unnest(p_messages) WITH ORDINALITY m, CAST(m.task_settings AS jsonb) s
        WHERE (m.sender IS NULL OR m.message_id = 'postbus.start:' || m.task_id)
            AND m.task_id = (SELECT o.task_id FROM postbus.outbox o WHERE o.message_id = m.message_id)
        ORDER BY m.task_id, m.task_settings IS NULL, m.ordinality
        ON CONFLICT DO NOTHING;
    END IF;
    FOREACH v_agent IN ARRAY coalesce(v_agents, '{}') LOOP
        PERFORM pg_notify('postbus', v_agent);
    END LOOP;
    RETURN v_ready;
END $$;

-- For shared commits. A duplicate id in someone's open transaction would hold the whole batch, so
-- this gives up early, and the client tries each publish alone.
CREATE FUNCTION postbus._publish(p_messages postbus._message[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM postbus._relay(p_messages, true);
END $$;

CREATE FUNCTION postbus._event(
    p_type text, p_payload json, p_task_id text, p_key text, p_caused_by text, p_depth integer, p_aftermath boolean
) RETURNS postbus._message LANGUAGE sql AS $$
    SELECT gen_random_uuid()::text, p_task_id, p_type, p_key, p_type, p_payload::text, NULL, NULL::float8,
        0::smallint, 'postbus', NULL, p_caused_by, p_depth, p_aftermath, false, NULL,
        (SELECT trace FROM postbus.outbox WHERE message_id = coalesce(p_caused_by, 'postbus.start:' || p_task_id)), NULL
$$;

-- Delivers stored messages to the instances that match them now and have not had them. Late deliveries
-- join the back of their mailbox's line. Hold the routing lock, or two callers may both deliver.
-- p_seen_before says that some may have deliveries already, which costs a pass over the hot table.
CREATE FUNCTION postbus._deliver_late(
    p_message_ids text[], p_agent text, p_seen_before boolean, OUT delivered bigint, OUT matched text[]
) LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    v_now timestamptz := postbus._now();
BEGIN
    WITH routed AS (
        SELECT m.position, m.message_id, m.task_id, m.type, m.priority, m.aftermath, m.wants_reply, m.due_at, r.*
        FROM postbus.outbox m,
            postbus._recipients(m.message_id, m.type, m.topic, m.key, m.task_id, m.recipient, m.sender, m.sender_key) r
        WHERE m.message_id = ANY (p_message_ids) AND m.dropped IS NULL AND r.agent = coalesce(p_agent, r.agent)
    ), had AS (
        -- One snapshot sees a delivery in exactly one of the three tables.
        SELECT message_id, agent, key FROM postbus.inbox WHERE p_seen_before AND message_id = ANY (p_message_ids)
        UNION ALL
        SELECT message_id, agent, key FROM postbus._withdrawn WHERE p_seen_before AND message_id = ANY (p_message_ids)
        UNION ALL
        SELECT message_id, agent, key FROM postbus._deliveries
        WHERE p_seen_before AND agent = ANY (array(SELECT DISTINCT agent FROM routed))
    ), added AS (
        INSERT INTO postbus._deliveries (
            message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
            queued_at, due_at, run_at, state)
        SELECT message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
            v_now, CASE WHEN due_at > v_now THEN due_at END, greatest(due_at, v_now), 'ready'
        FROM routed r
        WHERE NOT EXISTS (SELECT FROM had h WHERE (h.message_id, h.agent, h.key) = (r.message_id, r.agent, r.key))
        ORDER BY greatest(due_at, v_now), position
        RETURNING pg_notify('postbus', agent)
    )
    SELECT (SELECT count(*) FROM added), array(SELECT DISTINCT message_id FROM routed WHERE counts)
    INTO delivered, matched;
END $$;

CREATE FUNCTION postbus._lock_routing() RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(hashtext('postbus.routing'), 0) $$;

-- Call it with the routing lock held.
CREATE FUNCTION postbus._route_again(p_message_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v record;
BEGIN
    IF cardinality(p_message_ids) > 0 THEN
        SELECT * INTO v FROM postbus._deliver_late(p_message_ids, NULL,
            EXISTS (SELECT FROM postbus._unrouted WHERE message_id = ANY (p_message_ids) AND overheard));
        DELETE FROM postbus._unrouted WHERE message_id = ANY (v.matched);
        IF v.delivered > 0 THEN
            UPDATE postbus._unrouted SET overheard = true WHERE message_id = ANY (p_message_ids) AND NOT overheard;
        END IF;
    END IF;
END $$;

-- Stores agents, given as JSON, and their subscriptions, then delivers the mail that was waiting for them.
-- It only adds types and subscriptions, so that old and new workers can run side by side.
CREATE FUNCTION postbus._register(p_agents jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    a record;
    v_before postbus._agents;
    v_changed text[] := '{}';
BEGIN
    PERFORM postbus._lock_routing();
    FOR a IN SELECT * FROM jsonb_to_recordset(p_agents) AS (
        name text, per text, types text[], holds boolean, concurrency integer, rate_count integer,
        rate_period float8, subscriptions jsonb)
    LOOP
        SELECT * INTO v_before FROM postbus._agents WHERE name = a.name;
        IF FOUND AND v_before.per IS DISTINCT FROM a.per
            AND EXISTS (SELECT FROM postbus._deliveries WHERE agent = a.name AND state <> 'dead')
        THEN
            RAISE EXCEPTION USING ERRCODE = 'PB001', MESSAGE = format(
                'Agent %L had %s and now has %s, but unfinished deliveries are addressed the old way. '
                'Let the old code finish them, or give the agent a new name=.', a.name,
                coalesce('state per ' || v_before.per, 'no state'), coalesce('state per ' || a.per, 'no state'));
        END IF;
        INSERT INTO postbus._agents AS old
        VALUES (a.name, a.per, a.types, a.holds, a.concurrency, a.rate_count, make_interval(secs => a.rate_period))
        ON CONFLICT (name) DO UPDATE SET
            per = excluded.per, types = array(SELECT unnest(old.types) UNION SELECT unnest(excluded.types)),
            holds_on_dead_letter = excluded.holds_on_dead_letter, concurrency = excluded.concurrency,
            rate_count = excluded.rate_count, rate_period = excluded.rate_period;
        INSERT INTO postbus._subscriptions (topic, type, agent)
        SELECT s ->> 0, s ->> 1, a.name FROM jsonb_array_elements(a.subscriptions) s ON CONFLICT DO NOTHING;
        IF FOUND OR (v_before.types @> a.types) IS NOT TRUE THEN
            v_changed := v_changed || a.types;
        END IF;
    END LOOP;
    IF '*' = ANY (v_changed) THEN
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted));
    ELSE
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted WHERE type = ANY (v_changed)));
    END IF;
END $$;

CREATE FUNCTION postbus._subscribe(p_topic text, p_agent text, p_key text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM postbus._lock_routing();
    INSERT INTO postbus._subscriptions (topic, agent, key) VALUES (p_topic, p_agent, p_key) ON CONFLICT DO NOTHING;
    IF right(p_topic, 1) = '*' THEN
        PERFORM postbus._route_again(array(
            SELECT message_id FROM postbus._unrouted WHERE starts_with(topic, left(p_topic, -1))));
    ELSE
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted WHERE topic = p_topic));
    END IF;
END $$;
