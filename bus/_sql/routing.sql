-- Routing: which agent instances a message is owed to.

-- A row of _routes, for functions that keep them in an array.
CREATE TYPE postbus._route AS (agent text, per text, instance text, counts boolean);

-- Keeps _prefix_lengths up with the subscriptions.
CREATE FUNCTION postbus._note_prefix() RETURNS trigger LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    INSERT INTO postbus._prefix_lengths VALUES (length(NEW.topic) - 1) ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER note_prefix AFTER INSERT ON postbus._subscribers
    FOR EACH ROW WHEN (right(NEW.topic, 1) = '*') EXECUTE FUNCTION postbus._note_prefix();

-- The agent's row, if it handles the type.
CREATE FUNCTION postbus._agent_for(p_name text, p_type text) RETURNS SETOF postbus._agents LANGUAGE sql STABLE AS $$
    SELECT * FROM postbus._agents WHERE name = p_name AND (p_type = ANY (types) OR '*' = ANY (types))
$$;

-- The agents that take messages of this kind, and the instance if a subscription names one. An agent may come
-- up more than once. `counts` is false where a bare * matched.
CREATE FUNCTION postbus._routes(p_type text, p_topic text, p_recipient text)
RETURNS TABLE (agent text, per text, instance text, counts boolean) LANGUAGE sql STABLE AS $$
    SELECT s.agent, a.per, s.key, s.counts
    FROM (
        SELECT p_recipient COLLATE "C" AS agent, NULL AS key, true AS counts WHERE p_recipient IS NOT NULL
        UNION ALL
        SELECT agent, key, topic <> '*' FROM postbus._subscribers
        WHERE p_recipient IS NULL AND coalesce(type, p_type) = p_type AND topic = ANY (p_topic || array(
            SELECT left(p_topic, length) || '*' FROM postbus._prefix_lengths WHERE length <= length(p_topic)))
    ) s CROSS JOIN LATERAL (SELECT per FROM postbus._agent_for(s.agent, p_type) OFFSET 0) a
$$;

-- The key of the instance that takes a message: the one that a subscription names, else the task's or the message's.
CREATE FUNCTION postbus._instance(per text, named text, key text, task_id text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$
    SELECT CASE per WHEN 'key' THEN coalesce(named, key) WHEN 'task' THEN coalesce(named, task_id, key) ELSE key END
$$;

-- A publish skips the mailbox that it came from. A send, or a task's first message, does not.
CREATE FUNCTION postbus._is_own_publish(
    agent text, per text, key text, id text, task_id text, recipient text, sender text, sender_key text
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (agent = sender AND key = sender_key AND per IS NOT NULL AND recipient IS NULL
        AND id IS DISTINCT FROM 'postbus.start:' || task_id) IS TRUE
$$;

-- The agent instances that a message is owed to.
CREATE FUNCTION postbus._recipients(
    p_id text, p_type text, p_topic text, p_key text, p_task_id text, p_recipient text, p_sender text, p_sender_key text
) RETURNS TABLE (agent text, key text, has_mailbox boolean, counts boolean) LANGUAGE sql STABLE AS $$
    SELECT agent, key, per IS NOT NULL, bool_or(counts)
    FROM (
        SELECT *, postbus._instance(per, instance, p_key, p_task_id) COLLATE "C" AS key
        FROM postbus._routes(p_type, p_topic, p_recipient)) r
    WHERE NOT postbus._is_own_publish(agent, per, key, p_id, p_task_id, p_recipient, p_sender, p_sender_key)
    GROUP BY agent, key, per
$$;

-- Records dropped messages as withdrawn from those who would have got them, or else from '*'.
CREATE FUNCTION postbus._record_drops(p_message_ids text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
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

-- Delivers stored messages to the instances that match them now and have not had them. In a mailbox's queue
-- each goes ahead of what was published after it. Hold the routing lock, or two callers may both deliver.
-- p_seen_before says that some may have deliveries already, which costs a pass over the hot table.
CREATE FUNCTION postbus._deliver_late(
    p_message_ids text[], p_agent text, p_seen_before boolean, OUT delivered bigint, OUT matched text[]
) LANGUAGE plpgsql SET enable_nestloop = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
BEGIN
    WITH routed AS (
        SELECT m.position, m.message_id, m.task_id, m.type, m.priority, m.after_end, m.wants_reply, m.due_at, m.tenant,
            r.*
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
            message_id, task_id, agent, tenant, key, type, mailbox, priority, after_end, wants_reply,
            place, queued_at, due_at, run_at, state)
        SELECT message_id, task_id, agent, tenant, key, type,
            CASE WHEN has_mailbox THEN postbus._mailbox(agent, tenant, key) END, priority, after_end, wants_reply,
            position, v_now, CASE WHEN due_at > v_now THEN due_at END, greatest(due_at, v_now), 'ready'
        FROM routed r
        WHERE NOT EXISTS (SELECT FROM had h WHERE (h.message_id, h.agent, h.key) = (r.message_id, r.agent, r.key))
        ORDER BY greatest(due_at, v_now), position
        RETURNING postbus._notify(agent, 1)
    )
    SELECT (SELECT count(*) FROM added), array(SELECT DISTINCT message_id FROM routed WHERE counts)
    INTO delivered, matched;
END $$;

-- Whoever changes subscriptions or delivers late holds this lock until commit.
CREATE FUNCTION postbus._lock_routing() RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(hashtext('postbus.routing'), 0) $$;

-- Delivers those of the unrouted messages that now have a subscriber. Call it with the routing lock held.
CREATE FUNCTION postbus._route_again(p_message_ids text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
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

-- Has a row if an unrouted message may be owed to the agent: its publish did not see the agent's latest subscription,
-- and nobody has checked it since. Nothing may then take one of the agent's mailboxes, as the message may belong ahead.
-- Ask with a snapshot no older than the one that found the delivery, and no newer than the one that finds the head.
CREATE FUNCTION postbus._missed_mail(p_agent text) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._unrouted
    WHERE NOT checked AND routing_version < (SELECT routing_version FROM postbus._agents WHERE name = p_agent)
    ORDER BY routing_version LIMIT 1
$$;

-- Routes a batch of the mail that the agent may have missed, so that a claim need not wait for the sweeper. Returns
-- whether none is left. It only tries the routing lock.
CREATE FUNCTION postbus._catch_up(p_agent text) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    IF pg_try_advisory_xact_lock(hashtext('postbus.routing'), 0) THEN
        PERFORM postbus._route_unrouted();
    END IF;
    RETURN NOT EXISTS (SELECT FROM postbus._missed_mail(p_agent));
END $$;

-- Stores agents, given as JSON, and their subscriptions, then delivers the mail that was waiting for them.
-- Types and subscriptions are only added, so that old and new workers can run side by side.
CREATE FUNCTION postbus._register_agents(p_agents jsonb) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    a record;
    v_before postbus._agents;
    v_changed text[] := '{}';
BEGIN
    PERFORM postbus._lock_routing();
    FOR a IN SELECT * FROM jsonb_to_recordset(p_agents) AS (
        name text, per text, types text[], holds boolean, concurrency integer, rate_count integer,
        rate_period float8, tenant_concurrency integer, tenant_rate_count integer, tenant_rate_period float8,
        subscriptions jsonb)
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
        INSERT INTO postbus._agents AS old (
            name, per, types, holds_on_dead_letter, concurrency, rate_count, rate_period,
            tenant_concurrency, tenant_rate_count, tenant_rate_period)
        VALUES (a.name, a.per, a.types, a.holds, a.concurrency, a.rate_count, make_interval(secs => a.rate_period),
            a.tenant_concurrency, a.tenant_rate_count, make_interval(secs => a.tenant_rate_period))
        ON CONFLICT (name) DO UPDATE SET
            per = excluded.per, types = array(SELECT unnest(old.types) UNION SELECT unnest(excluded.types)),
            holds_on_dead_letter = excluded.holds_on_dead_letter, concurrency = excluded.concurrency,
            rate_count = excluded.rate_count, rate_period = excluded.rate_period,
            tenant_concurrency = excluded.tenant_concurrency, tenant_rate_count = excluded.tenant_rate_count,
            tenant_rate_period = excluded.tenant_rate_period;
        INSERT INTO postbus._subscribers (topic, type, agent)
        SELECT s ->> 0, s ->> 1, a.name FROM jsonb_array_elements(a.subscriptions) s ON CONFLICT DO NOTHING;
        IF FOUND OR (v_before.types @> a.types) IS NOT TRUE THEN
            v_changed := v_changed || a.types;
            UPDATE postbus._agents SET routing_version = DEFAULT WHERE name = a.name;
        END IF;
    END LOOP;
    IF '*' = ANY (v_changed) THEN
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted));
    ELSE
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted WHERE type = ANY (v_changed)));
    END IF;
END $$;

-- Subscribes an agent at run time, then delivers the mail that was waiting for that topic.
CREATE FUNCTION postbus._add_subscription(p_topic text, p_agent text, p_key text) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM postbus._lock_routing();
    INSERT INTO postbus._subscribers (topic, agent, key) VALUES (p_topic, p_agent, p_key) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        UPDATE postbus._agents SET routing_version = DEFAULT WHERE name = p_agent;
    END IF;
    IF right(p_topic, 1) = '*' THEN
        PERFORM postbus._route_again(array(
            SELECT message_id FROM postbus._unrouted WHERE starts_with(topic, left(p_topic, -1))));
    ELSE
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted WHERE topic = p_topic));
    END IF;
END $$;
