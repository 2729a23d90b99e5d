-- What several statements of recovery/explain and recovery/replay share. The planner inlines each function.

-- A delivery's last failure. There is no row if it has never failed.
CREATE FUNCTION postbus._last_failure(p_delivery_id bigint) RETURNS SETOF postbus._failures LANGUAGE sql STABLE
AS $$ SELECT * FROM postbus._failures WHERE delivery_id = p_delivery_id ORDER BY id DESC LIMIT 1 $$;

-- How a repair lists a delivery. The ref changes with each failure, so it names what a person saw.
CREATE FUNCTION postbus._listed(p_delivery_id bigint) RETURNS TABLE (ref text, error text) LANGUAGE sql STABLE AS $$
    SELECT p_delivery_id || '.' || coalesce(f.id, 0),
        CASE WHEN length(left(f.error, 1001)) > 1000 THEN left(f.error, 1000) || ' [...]' ELSE f.error END
    FROM (SELECT) one LEFT JOIN postbus._last_failure(p_delivery_id) f ON true
$$;

-- Whether people see the entry as a step or a wait. The time or a random value, a framework's run and the rest between a
-- step's attempts are the engine's own.
CREATE FUNCTION postbus._is_shown(s postbus._steps) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT s.kind NOT IN ('value', 'run') AND (s.kind, s.subject) IS DISTINCT FROM ('sleep', 'retry') $$;

-- Whether the handler caught the failure of this ask or join and went on, so that other entries depend on it.
CREATE FUNCTION postbus._went_on_after(s postbus._steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM postbus._steps l
        WHERE l.delivery_id = s.delivery_id AND l.name <> s.name AND postbus._is_shown(l)
            AND (l.name = s.within OR l.started_at > s.finished_at AND coalesce(l.seen > s.seen, true))
            AND (l.fork IS NOT NULL OR l.seen IS NOT NULL OR l.version IS NULL))
$$;

-- Whether this is a join that was refused, or found that one of its tasks had not completed.
CREATE FUNCTION postbus._is_failed_join(s postbus._steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN s.kind <> 'join' THEN false WHEN s.status <> 'done' THEN s.status = 'failed'
        ELSE EXISTS (SELECT FROM json_array_elements(s.result::json) ending WHERE ending ->> 1 <> 'completed') END
$$;

-- Whether this is an ask or a join that may yet be answered. If the handler went on after its failure, that stands.
CREATE FUNCTION postbus._is_unanswered(s postbus._steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT s.kind IN ('ask', 'join') AND s.raised IS NULL AND CASE
        WHEN s.status = 'failed' OR postbus._is_failed_join(s) THEN NOT postbus._went_on_after(s)
        ELSE s.status IN ('waiting', 'abandoned') END
$$;

-- How an error names a step. Python's quoting is not repeated here, so a name that needs it matches any.
CREATE FUNCTION postbus._as_named(p_name text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN p_name ~ '[[:cntrl:]''\\]' THEN '' ELSE '''' || p_name || '''' END $$;

-- The entry whose stored outcome made the delivery fail, and which a plain replay meets again: a step's error, a
-- time-out, or the failure of an ask or a join. The words are those of _engine/retrace/stops.py, where Python quotes the name.
CREATE FUNCTION postbus._stored_failure(p_delivery_id bigint) RETURNS TABLE (name text, kind text, status text)
LANGUAGE sql STABLE AS $$
    SELECT s.name, s.kind, s.status FROM postbus._last_failure(p_delivery_id) f, postbus._steps s
    WHERE s.delivery_id = p_delivery_id AND CASE
        WHEN s.status = 'timed_out' THEN starts_with(f.error, 'TimeoutError')
        WHEN s.kind = 'join' THEN postbus._is_failed_join(s) AND postbus._went_on_after(s)
            AND starts_with(f.error, coalesce('Reject: ' || left(s.error, 200), 'TaskFailed'))
        WHEN s.status <> 'failed' THEN false
        WHEN s.kind = 'ask' THEN starts_with(f.error, 'AskFailed: ' || left(s.error, 200)) AND postbus._went_on_after(s)
        ELSE strpos(f.error, 'That error is stored with step ' || postbus._as_named(s.name)) > 0 END
    ORDER BY s.kind = 'step' DESC, s.seen DESC NULLS LAST, s.position DESC LIMIT 1
$$;

-- The steps whose unknown outcome stands in a delivery's way. One whose error the handler caught does not, unless
-- the delivery failed over it.
CREATE FUNCTION postbus._unsettled_steps(p_delivery_id bigint) RETURNS SETOF postbus._steps LANGUAGE sql STABLE AS $$
    SELECT * FROM postbus._steps WHERE delivery_id = p_delivery_id AND status = 'started' AND (
        raised IS NULL OR (SELECT strpos(error, '`postbus settle`') > 0 FROM postbus._last_failure(p_delivery_id)))
$$;

-- Whether settle may replace the result of a finished step that is unsafe to repeat: a person gave it, or the handler
-- could not read it. The words are those of _engine/steps.py.
CREATE FUNCTION postbus._may_correct(s postbus._steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT s.once AND s.status = 'done' AND (s.actor IS NOT NULL OR EXISTS (
        SELECT FROM postbus._last_failure(s.delivery_id)
        WHERE starts_with(error, 'Reject: The stored result of ' || postbus._as_named(s.name))))
$$;

-- The steps of a delivery that settle takes. The ref names what a person saw: it changes with the result and with each
-- attempt. A step with a check= is tried again under its old row, so any run of the delivery counts as an attempt.
CREATE FUNCTION postbus._steps_to_settle(p_delivery_id bigint) RETURNS TABLE (
    name text, status text, result text, actor text, schema text, started_at timestamptz, place bigint, ref text
) LANGUAGE sql STABLE AS $$
    SELECT s.name, s.status, s.result, s.actor, s.schema, s.started_at, s.position,
        left(encode(sha256(convert_to(concat_ws(' ', s.position, s.status, s.result, CASE s.status WHEN 'started' THEN ROW(
            (SELECT runs FROM postbus._deliveries WHERE id = s.delivery_id),
            (SELECT id FROM postbus._last_failure(s.delivery_id)))::text END), 'UTF8')), 'hex'), 10)
    FROM postbus._all_steps s WHERE s.delivery_id = p_delivery_id AND CASE
        WHEN s.once AND s.status = 'done' THEN postbus._may_correct(ROW(s.*)::postbus._steps)
        ELSE s.status IN ('started', 'not done') END
$$;

-- A preview of at most 200 characters. Only the start of a long value is read.
CREATE FUNCTION postbus._shortened(p_text text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN length(left(p_text, 201)) > 200 THEN left(p_text, 197) || '...' ELSE p_text END $$;

-- A payload for a suggested command. One that is too long is left to be filled in.
CREATE FUNCTION postbus._payload_argument(p_payload text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN octet_length(p_payload) <= 2000 THEN p_payload ELSE 'JSON' END $$;

-- The filter of `postbus tail`. Every part that is not null must hold, and a topic may be a prefix that ends in *.
CREATE FUNCTION postbus._passes_filter(
    m postbus.outbox, p_task_id text, p_types text[], p_topic text, p_key text, p_sender text, p_tenant text
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (p_task_id IS NULL OR m.task_id = p_task_id) AND (p_types IS NULL OR m.type = ANY (p_types))
        AND (p_topic IS NULL OR m.topic = p_topic OR right(p_topic, 1) = '*' AND m.topic ^@ left(p_topic, -1))
        AND (p_key IS NULL OR m.key = p_key) AND (p_sender IS NULL OR m.sender = p_sender)
        AND (p_tenant IS NULL OR m.tenant = p_tenant)
$$;
