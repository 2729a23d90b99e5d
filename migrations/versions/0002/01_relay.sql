-- Publishing. Starting a statement costs more than one message does, so a message alone has a function of its own.
-- A change to either belongs in the other, and in 02_plain.sql.

CREATE TYPE postbus._route AS (agent text, per text, instance text, counts boolean);

-- As _relay, for one message that no intervention dropped.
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
        caused_by, depth, aftermath, wants_reply, trace, published_at, due_at)
    VALUES (one.message_id, one.task_id, one.topic, one.key, one.type, one.payload, one.recipient,
        coalesce(one.priority, 0), one.sender, one.sender_key, one.caused_by, coalesce(one.depth, 0),
        one.aftermath IS TRUE, one.wants_reply IS TRUE, one.trace, v_now, v_due_at)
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

-- Stores the messages whose ids are new, with their deliveries. Returns the ready deliveries; with
-- p_notify it wakes their agents' workers itself.
CREATE OR REPLACE FUNCTION postbus._relay(p_messages postbus._message[], p_notify boolean) RETURNS bigint[]
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    v_now timestamptz;
    v_ready bigint[];
    v_opens_task boolean;
    v_dropped text[];
    v_notified bigint;
BEGIN
    IF cardinality(p_messages) = 1 AND p_messages[1].dropped IS NULL THEN
        RETURN postbus._relay_one(p_messages[1], p_notify);
    END IF;
    v_now := postbus._now();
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

    IF v_dropped IS NOT NULL THEN
        PERFORM postbus._record_drops(v_dropped);
    END IF;
    IF v_opens_task THEN
        PERFORM postbus._open_tasks(p_messages, v_now);
    END IF;
    RETURN v_ready;
END $$;
