-- What several statements of recovery/explain and recovery/replay share. The planner inlines each function.

-- A delivery's last failure. There is no row if it has never failed.
CREATE FUNCTION postbus._last_failure(p_delivery_id bigint) RETURNS SETOF postbus._failures LANGUAGE sql STABLE
AS $$ SELECT * FROM postbus._failures WHERE delivery_id = p_delivery_id ORDER BY id DESC LIMIT 1 $$;

-- The name of the wait whose time-out made the delivery fail, if one did.
CREATE FUNCTION postbus._timed_out_wait(p_delivery_id bigint) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT name FROM postbus._steps WHERE delivery_id = p_delivery_id AND status = 'timed_out'
        AND (SELECT starts_with(error, 'TimeoutError') FROM postbus._last_failure(p_delivery_id))
    ORDER BY position DESC LIMIT 1
$$;

-- A preview of at most 200 characters. Only the start of a long value is read.
CREATE FUNCTION postbus._shortened(p_text text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN length(left(p_text, 201)) > 200 THEN left(p_text, 197) || '...' ELSE p_text END $$;

-- A payload for a suggested command. One that is too long is left to be filled in.
CREATE FUNCTION postbus._payload_argument(p_payload text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN octet_length(p_payload) <= 2000 THEN p_payload ELSE 'JSON' END $$;

-- The filter of `postbus tail`. Every part that is not null must hold, and a topic may be a prefix that ends in *.
CREATE FUNCTION postbus._passes_filter(
    m postbus.outbox, p_task_id text, p_types text[], p_topic text, p_key text, p_sender text
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (p_task_id IS NULL OR m.task_id = p_task_id) AND (p_types IS NULL OR m.type = ANY (p_types))
        AND (p_topic IS NULL OR m.topic = p_topic OR right(p_topic, 1) = '*' AND m.topic ^@ left(p_topic, -1))
        AND (p_key IS NULL OR m.key = p_key) AND (p_sender IS NULL OR m.sender = p_sender)
$$;
