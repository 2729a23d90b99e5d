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

-- Tells the agent's workers of new deliveries. They draw lots by the transaction's id, so that not all need look.
CREATE FUNCTION postbus._notify(agent text, deliveries bigint) RETURNS void LANGUAGE sql
AS $$ SELECT pg_notify('postbus', pg_current_xact_id()::text || ' ' || deliveries::text || ' ' || agent) $$;

-- The agents that take messages of this kind, and the instance if a subscription names one. An agent may come
-- up more than once. `counts` is false where a bare * matched.
CREATE FUNCTION postbus._routes(p_type text, p_topic text, p_recipient text)
RETURNS TABLE (agent text, per text, instance text, counts boolean) LANGUAGE sql STABLE AS $$
    SELECT s.agent, a.per, s.key, s.counts
    FROM (
        SELECT p_recipient COLLATE "C" AS agent, NULL AS key, true AS counts WHERE p_recipient IS NOT NULL
        UNION ALL
        SELECT agent, key, topic <> '*' FROM postbus._subscriptions
        WHERE p_recipient IS NULL AND coalesce(type, p_type) = p_type AND topic = ANY (p_topic || array(
            SELECT left(p_topic, length) || '*' FROM postbus._prefix_lengths WHERE length <= length(p_topic)))
    ) s CROSS JOIN LATERAL (
        SELECT per FROM postbus._agents WHERE name = s.agent AND (p_type = ANY (types) OR '*' = ANY (types)) OFFSET 0
    ) a
$$;

CREATE FUNCTION postbus._instance(per text, named text, key text, task_id text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE per WHEN 'key' THEN coalesce(named, key) WHEN 'task' THEN coalesce(named, task_id, key) ELSE key END $$;

-- A publish skips the mailbox that it came from. A send, or a task's first message, does not.
CREATE FUNCTION postbus._is_echo(
    agent text, per text, key text, id text, task_id text, recipient text, sender text, sender_key text
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (agent = sender AND key = sender_key AND per IS NOT NULL AND recipient IS NULL
        AND id IS DISTINCT FROM 'postbus.start:' || task_id) IS TRUE
$$;

-- The agent instances that a message is owed to.
CREATE FUNCTION postbus._recipients(
    p_id text, p_type text, p_topic text, p_key text, p_task_id text, p_recipient text, p_sender text, p_sender_key text
) RETURNS TABLE (agent text, key text, mailbox integer, counts boolean) LANGUAGE sql STABLE AS $$
    SELECT agent, key, CASE WHEN per IS NOT NULL THEN postbus._mailbox(agent, key) END, bool_or(counts)
    FROM (
        SELECT *, postbus._instance(per, instance, p_key, p_task_id) COLLATE "C" AS key
        FROM postbus._routes(p_type, p_topic, p_recipient)) r
    WHERE NOT postbus._is_echo(agent, per, key, p_id, p_task_id, p_recipient, p_sender, p_sender_key)
    GROUP BY agent, key, per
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

CREATE FUNCTION postbus._opens_task(id text, task_id text, sender text) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT task_id IS NOT NULL AND (sender IS NULL OR id = 'postbus.start:' || task_id) $$;

CREATE FUNCTION postbus._open_tasks(p_messages postbus._message[], p_now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._tasks (task_id, key, created_at, deadline, max_messages, max_tokens, max_cost)
    SELECT m.task_id, m.key, p_now,
        coalesce((s ->> 'deadline_at')::timestamptz, p_now + make_interval(secs => (s ->> 'deadline')::float8)),
        (s ->> 'messages')::bigint, (s ->> 'tokens')::bigint, (s ->> 'cost')::numeric
    FROM unnest(p_messages) WITH ORDINALITY m, CAST(m.task_settings AS jsonb) s
    WHERE postbus._opens_task(m.message_id, m.task_id, m.sender)
        AND m.task_id = (SELECT o.task_id FROM postbus.outbox o WHERE o.message_id = m.message_id)
    ORDER BY m.task_id, m.task_settings IS NULL, m.ordinality
    ON CONFLICT DO NOTHING;
END $$;

-- Stores the messages whose ids are new, with their deliveries. Returns the ready deliveries; with
-- p_notify it wakes their agents' workers itself.
CREATE FUNCTION postbus._relay(p_messages postbus._message[], p_notify boolean) RETURNS bigint[]
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_ready bigint[];
    v_opens_task boolean;
    v_dropped text[];
    v_notified bigint;
    one postbus._message := p_messages[1];
    v_position bigint;
    v_due_at timestamptz;
    v_id bigint;
    v_key text;
    v_agent text;
    v_agents text[];                        -- with v_keys, the first instance of each agent
    v_keys text[];
    v_fans_out boolean;
    v_counts boolean;
    route record;
BEGIN
    -- Starting the statement for a batch costs several times what one message does.
    IF cardinality(p_messages) = 1 AND one.dropped IS NULL THEN
        v_due_at := v_now + make_interval(secs => one.delay);
        INSERT INTO postbus.outbox (
            message_id, task_id, topic, key, type, payload, recipient, priority, sender, sender_key,
            caused_by, depth, aftermath, wants_reply, trace, published_at, due_at)
        VALUES (one.message_id, one.task_id, one.topic, one.key, one.type, one.payload, one.recipient,
            coalesce(one.priority, 0), one.sender, one.sender_key, one.caused_by, coalesce(one.depth, 0),
            one.aftermath IS TRUE, one.wants_reply IS TRUE, one.trace, v_now, v_due_at)
        ON CONFLICT DO NOTHING RETURNING position INTO v_position;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
        FOR route IN SELECT * FROM postbus._routes(one.type, one.topic, one.recipient) LOOP
            v_key := postbus._instance(route.per, route.instance, one.key, one.task_id);
            CONTINUE WHEN postbus._is_echo(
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
                message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
                queued_at, due_at, run_at, state)
            VALUES (one.message_id, one.task_id, route.agent, v_key, one.type,
                CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, v_key) END, coalesce(one.priority, 0),
                one.aftermath IS TRUE, one.wants_reply IS TRUE, v_now, v_due_at, coalesce(v_due_at, v_now), 'ready')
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
                    message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
                    queued_at, due_at, run_at, state)
                SELECT one.message_id, one.task_id, agent, key, one.type, mailbox, coalesce(one.priority, 0),
                    one.aftermath IS TRUE, one.wants_reply IS TRUE, v_now, v_due_at, coalesce(v_due_at, v_now), 'ready'
                FROM owed WHERE key IS DISTINCT FROM v_keys[array_position(v_agents, agent)]
                RETURNING id
            )
            SELECT v_ready || array(SELECT id FROM delivered), v_counts OR EXISTS (SELECT FROM owed WHERE counts)
            INTO v_ready, v_counts;
            PERFORM postbus._notify(agent, count(*))
            FROM postbus._deliveries WHERE p_notify AND id = ANY (v_ready) GROUP BY agent;
        ELSIF p_notify THEN
            FOREACH v_agent IN ARRAY coalesce(v_agents, '{}') LOOP
                PERFORM postbus._notify(v_agent, 1);
            END LOOP;
        END IF;
        IF v_counts IS NOT TRUE AND one.sender IS DISTINCT FROM 'postbus' THEN
            INSERT INTO postbus._unrouted (position, message_id, topic, type, overheard)
            VALUES (v_position, one.message_id, one.topic, one.type, v_ready IS NOT NULL);
        END IF;
        v_opens_task := postbus._opens_task(one.message_id, one.task_id, one.sender);
    ELSE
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
        ), routes AS MATERIALIZED (
            SELECT * FROM (SELECT DISTINCT type, topic, recipient FROM stored) k,
                LATERAL (SELECT * FROM postbus._routes(k.type, k.topic, k.recipient) OFFSET 0) r
        ), routed AS (
            SELECT DISTINCT ON (position, agent, key) * FROM (
                SELECT m.position, m.message_id, m.task_id, m.topic, m.type, m.priority, m.sender, m.aftermath,
                    m.wants_reply, m.due_at, r.agent, r.per, r.counts,
                    postbus._instance(r.per, r.instance, m.key, m.task_id) AS key
                FROM stored m LEFT JOIN routes r
                    ON (r.type, r.topic, coalesce(r.recipient, '')) = (m.type, m.topic, coalesce(m.recipient, ''))
                    AND NOT postbus._is_echo(r.agent, r.per, postbus._instance(r.per, r.instance, m.key, m.task_id),
                        m.message_id, m.task_id, m.recipient, m.sender, m.sender_key)
                WHERE m.dropped IS NULL) matched
            ORDER BY position, agent, key, counts DESC
        ), delivered AS (
            -- A mailbox's later rows start parked: whoever ends the first one wakes the next.
            INSERT INTO postbus._deliveries (
                message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
                queued_at, due_at, run_at, state)
            SELECT message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
                v_now, due_at, coalesce(due_at, v_now),
                CASE WHEN mailbox IS NOT NULL AND due_at IS NULL
                    AND row_number() OVER (PARTITION BY line, agent, key, due_at ORDER BY position) > 1
                    THEN 'parked' ELSE 'ready' END
            FROM (
                SELECT *, CASE WHEN per IS NOT NULL THEN postbus._mailbox(agent, key) END AS mailbox,
                    CASE WHEN per IS NULL THEN position ELSE postbus._mailbox(agent, key) END AS line
                FROM routed WHERE agent IS NOT NULL) owed
            ORDER BY position
            RETURNING id, agent, state
        ), unrouted AS (
            INSERT INTO postbus._unrouted (position, message_id, topic, type, overheard)
            SELECT position, message_id, topic, type, count(agent) > 0 FROM routed
            WHERE sender IS DISTINCT FROM 'postbus' AND EXISTS (SELECT FROM routed WHERE counts IS NOT TRUE)
            GROUP BY position, message_id, topic, type HAVING bool_or(counts) IS NOT TRUE
        )
        SELECT array_agg(id),
            EXISTS (SELECT FROM stored WHERE postbus._opens_task(message_id, task_id, sender)),
            (SELECT array_agg(message_id) FROM stored WHERE dropped IS NOT NULL),
            (SELECT count(postbus._notify(agent, count)) FROM (
                SELECT agent, count(*) FROM delivered WHERE p_notify AND state = 'ready' GROUP BY agent) agents)
        INTO v_ready, v_opens_task, v_dropped, v_notified
        FROM delivered WHERE state = 'ready';
    END IF;

    IF v_dropped IS NOT NULL THEN
        PERFORM postbus._record_drops(v_dropped);
    END IF;
    IF v_opens_task THEN
        PERFORM postbus._open_tasks(p_messages, v_now);
    END IF;
    RETURN v_ready;
END $$;

-- For shared commits. A duplicate id in someone's open transaction would hold the whole batch, so
-- this gives up early, and the client tries each publish alone.
CREATE FUNCTION postbus._publish(p_messages postbus._message[]) RETURNS integer
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
BEGIN
    RETURN cardinality(postbus._relay(p_messages, true));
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
        RETURNING postbus._notify(agent, 1)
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
