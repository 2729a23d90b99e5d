-- As _publish, for plain messages: those with a type, a topic, a key and a payload, and nothing else. Their ids must be
-- new, as a duplicate raises. What is unrouted, or meets a subscription that names an instance, goes to the relay.

CREATE FUNCTION postbus._plain(id text, type text, topic text, key text, payload text) RETURNS postbus._message
LANGUAGE sql IMMUTABLE AS $$
    SELECT (id, NULL, topic, key, type, payload,
        NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::postbus._message
$$;

CREATE FUNCTION postbus._publish_plain(p_type text, p_topic text, p_id text, p_key text, p_payload text)
RETURNS void LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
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
        message_id, key, payload, topic, type, published_at, priority, depth, aftermath, wants_reply)
    VALUES (p_id, p_key, p_payload, p_topic, p_type, v_now, 0, 0, false, false);
    FOREACH route IN ARRAY v_routes LOOP
        CONTINUE WHEN route.agent = ANY (v_served);
        v_served := v_served || route.agent;
        INSERT INTO postbus._deliveries (
            message_id, key, agent, type, mailbox, queued_at, run_at, state, priority, aftermath, wants_reply)
        VALUES (p_id, p_key, route.agent, p_type,
            CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, p_key) END,
            v_now, v_now, 'ready', 0, false, false);
        v_called := postbus._notify(route.agent, 1) IS NULL;
    END LOOP;
END $$;

CREATE FUNCTION postbus._publish_plain_many(p_type text, p_topic text, p_ids text[], p_keys text[], p_payloads text[])
RETURNS void LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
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
        PERFORM postbus._relay(array(
            SELECT postbus._plain(id, p_type, p_topic, key, payload)
            FROM unnest(p_ids, p_keys, p_payloads) m (id, key, payload)), true);
        RETURN;
    END IF;

    INSERT INTO postbus.outbox (
        message_id, key, payload, topic, type, published_at, priority, depth, aftermath, wants_reply)
    SELECT unnest(p_ids), unnest(p_keys), unnest(p_payloads), p_topic, p_type, v_now, 0, 0, false, false;
    FOREACH route IN ARRAY v_routes LOOP
        CONTINUE WHEN route.agent = ANY (v_served);
        v_served := v_served || route.agent;
        IF route.per IS NULL THEN
            INSERT INTO postbus._deliveries (
                message_id, key, agent, type, queued_at, run_at, state, priority, aftermath, wants_reply)
            SELECT unnest(p_ids), unnest(p_keys), route.agent, p_type, v_now, v_now, 'ready', 0, false, false;
            v_ready := cardinality(p_ids);
        ELSE
            -- A mailbox's later rows start parked: whoever ends the first one wakes the next.
            WITH delivered AS (
                INSERT INTO postbus._deliveries (
                    message_id, key, agent, type, mailbox, queued_at, run_at, state, priority, aftermath, wants_reply)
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
