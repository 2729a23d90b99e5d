-- What a turn returns, and its shortest way from one handler to the next.

CREATE TYPE postbus._turn_notes AS (
    next_in float8, refused bigint[], waits postbus._step_state[], paused text[],
    swept_at timestamptz                    -- when it claimed, if it passed over no row that it could have had
);

-- The columns of _claimed. The last row of a turn has notes and nothing else.
CREATE TYPE postbus._turn_row AS (
    id bigint, token bigint, mailbox integer, agent text, key text, type text, message_id text, task_id text,
    attempts integer, runs integer, crashes smallint, priority smallint, wants_reply boolean, aftermath boolean,
    topic text, message_key text, sender text, depth integer, payload text,
    turn bigint, state text, state_is_large boolean, run_at timestamptz, trace text,
    notes postbus._turn_notes
);

-- Whether _drop_halted must look at the task's deliveries before any starts.
CREATE FUNCTION postbus._bars_claims(t postbus._tasks, p_now timestamptz) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN t.outcome IS NULL THEN t.paused_by_hand OR t.over_budget OR t.deadline <= p_now
        ELSE t.outcome IN ('cancelled', 'timed_out') END
$$;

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
    v_turn bigint;
    v_state text;
    v_is_large boolean;
BEGIN
    IF m.recipient IS NULL THEN
        v_routes := array(
            SELECT r::postbus._route FROM postbus._routes(m.type, m.topic, NULL) r
            WHERE NOT postbus._is_echo(agent, per, postbus._instance(per, instance, m.key, m.task_id),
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
        caused_by, depth, aftermath, wants_reply, trace, published_at)
    VALUES (m.message_id, m.task_id, m.topic, m.key, m.type, m.payload, m.recipient, 0, m.sender, m.sender_key,
        m.caused_by, coalesce(m.depth, 0), m.aftermath IS TRUE, m.wants_reply IS TRUE, m.trace, v_now)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    INSERT INTO postbus._deliveries (
        message_id, task_id, agent, key, type, mailbox, priority, aftermath, wants_reply,
        queued_at, run_at, started_at, state, worker, token, held, runs)
    VALUES (m.message_id, m.task_id, route.agent, v_key, m.type, v_mailbox, 0, m.aftermath IS TRUE, m.wants_reply IS TRUE,
        v_now, v_now, v_now, 'running', p_worker, p_token, v_mailbox IS NOT NULL, 1)
    RETURNING id INTO v_id;
    IF v_mailbox IS NOT NULL THEN
        SELECT turn, CASE WHEN octet_length(state) <= 4096 THEN state END, octet_length(state) > 4096
        INTO v_turn, v_state, v_is_large FROM postbus._states WHERE agent = route.agent AND key = v_key;
    END IF;
    RETURN (v_id, p_token, v_mailbox, route.agent, v_key, m.type, m.message_id, m.task_id, 0, 1, 0, 0,
        m.wants_reply IS TRUE, m.aftermath IS TRUE, m.topic, m.key, m.sender, coalesce(m.depth, 0),
        CASE WHEN octet_length(m.payload) <= 4096 THEN m.payload END, v_turn, v_state, v_is_large, v_now, m.trace,
        NULL)::postbus._turn_row;
END $$;
