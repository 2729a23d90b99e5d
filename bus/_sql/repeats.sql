-- Tells a repeat from an id that is reused for other content. All this runs only once an id is found to be taken.
--
-- A mask says which parts of a value its caller did not set: see _model/origins.py. It is true for such a part, an
-- object of masks by field or index for a container, and that object in an array for a set, whose order means nothing.

-- The value without the parts that were not set, and with its sets in order. _model/origins.py has a twin.
CREATE FUNCTION postbus._given(p_value jsonb, p_mask jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_parts jsonb := coalesce(p_mask -> 0, p_mask);
BEGIN
    IF p_mask IS NOT NULL AND jsonb_typeof(p_value) = 'object' THEN
        RETURN (SELECT coalesce(jsonb_object_agg(key, postbus._given(value, v_parts -> key)), '{}')
            FROM jsonb_each(p_value) WHERE v_parts -> key IS DISTINCT FROM 'true');
    ELSIF p_mask IS NOT NULL AND jsonb_typeof(p_value) = 'array' THEN
        RETURN (
            SELECT coalesce(jsonb_agg(item
                ORDER BY CASE jsonb_typeof(p_mask) WHEN 'array' THEN item::text END COLLATE "C", place), '[]')
            FROM jsonb_array_elements(p_value) WITH ORDINALITY e (value, place),
                postbus._given(value, v_parts -> (place - 1)::text) item);
    END IF;
    RETURN p_value;
END $$;

-- Whether two values differ in a part that either caller set. A value that one of them lacks is null.
CREATE FUNCTION postbus._differ(a jsonb, b jsonb, a_mask jsonb, b_mask jsonb, p_depth integer) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF a = b OR (a IS NULL OR a_mask = 'true') AND (b IS NULL OR b_mask = 'true') THEN
        RETURN false;
    ELSIF jsonb_typeof(a) IS DISTINCT FROM jsonb_typeof(b) OR jsonb_typeof(a) NOT IN ('object', 'array')
        OR coalesce(a_mask, b_mask) IS NULL OR p_depth > 100
    THEN
        RETURN true;
    ELSIF jsonb_typeof(a) = 'array' AND jsonb_array_length(a) <> jsonb_array_length(b) THEN
        RETURN true;
    ELSIF 'array' IN (jsonb_typeof(a_mask), jsonb_typeof(b_mask)) THEN
        RETURN postbus._given(a, CASE jsonb_typeof(a_mask) WHEN 'array' THEN a_mask ELSE b_mask END)
            <> postbus._given(b, CASE jsonb_typeof(b_mask) WHEN 'array' THEN b_mask ELSE a_mask END);
    END IF;
    RETURN EXISTS (
        SELECT FROM postbus._parts(a) x FULL JOIN postbus._parts(b) y USING (name)
        WHERE postbus._differ(x.part, y.part, CASE a_mask WHEN 'true' THEN a_mask ELSE a_mask -> name END,
            CASE b_mask WHEN 'true' THEN b_mask ELSE b_mask -> name END, p_depth + 1));
END $$;

-- The members of an object, or the items of an array by their index.
CREATE FUNCTION postbus._parts(p_value jsonb) RETURNS TABLE (name text, part jsonb) LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM jsonb_each(CASE jsonb_typeof(p_value) WHEN 'object' THEN p_value END)
    UNION ALL
    SELECT (place - 1)::text, item
    FROM jsonb_array_elements(CASE jsonb_typeof(p_value) WHEN 'array' THEN p_value END) WITH ORDINALITY e (item, place)
$$;

-- What a message is known by as its caller gave it, before any intervention. _model/origins.py has a twin.
CREATE FUNCTION postbus._given_digest(p_type text, p_topic text, p_payload text, p_origin jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(p_origin ->> 'digest', encode(sha256(convert_to(jsonb_build_array(
        p_type, p_topic, postbus._given(postbus._jsonb(p_payload), p_origin -> 'unset'))::text, 'UTF8')), 'hex'))
$$;

-- The error for the first of these messages whose id is another tenant's or has other content, or null. Only the content
-- of a message with an origin is compared. A stored one without is compared in what the repeat sets, unless an
-- intervention may have rewritten it. It runs as its owner, since a publisher may read no payload.
CREATE FUNCTION postbus._conflict(p_messages postbus._outgoing[]) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    m postbus._outgoing;
    s postbus.outbox;
    ours jsonb;
    theirs jsonb;
    v_is_rewritten boolean;
    v_other text;
BEGIN
    FOREACH m IN ARRAY p_messages LOOP
        SELECT * INTO s FROM postbus.outbox WHERE message_id = m.message_id;
        CONTINUE WHEN NOT FOUND;
        IF s.tenant <> postbus._tenant_of(m.tenant, m.message_id, m.task_id, m.caused_by) THEN
            RETURN postbus._taken_by_another(m.message_id, m.task_id);
        END IF;
        ours := m.settings::jsonb -> 'origin';
        CONTINUE WHEN ours IS NULL;
        theirs := coalesce(s.origin::jsonb, '{"unset": true, "inherits_key": true}');
        v_is_rewritten := ours ? 'digest' OR theirs ? 'digest';
        v_other := CASE
            WHEN s.task_id IS DISTINCT FROM m.task_id THEN 'task'
            WHEN s.recipient IS DISTINCT FROM m.recipient THEN 'recipient'
            WHEN s.key <> m.key AND (s.key <> coalesce(s.task_id, 'default') AND NOT theirs ? 'inherits_key'
                OR m.key <> coalesce(m.task_id, 'default') AND NOT ours ? 'inherits_key') THEN 'key'
            WHEN s.origin IS NULL AND m.settings::jsonb ? 'checked' THEN NULL
            WHEN s.type <> m.type THEN 'type'
            WHEN s.topic <> m.topic THEN 'topic'
            WHEN s.payload = m.payload THEN NULL
            WHEN v_is_rewritten OR postbus._differ(
                postbus._jsonb(s.payload), postbus._jsonb(m.payload), theirs -> 'unset', ours -> 'unset', 0)
            THEN 'payload' END;
        IF v_other IN ('type', 'topic', 'payload') AND v_is_rewritten THEN
            CONTINUE WHEN postbus._given_digest(s.type, s.topic, s.payload, theirs)
                = postbus._given_digest(m.type, m.topic, m.payload, ours);
        END IF;
        IF v_other IS NOT NULL THEN
            RETURN format('The %s belongs to a message with another %s. Nothing was published. Give other content an '
                'id of its own; a repeat must be the same as the first.',
                CASE WHEN m.message_id = 'postbus.start:' || m.task_id THEN 'task id ' || quote_literal(m.task_id)
                    ELSE 'id ' || quote_literal(m.message_id) END, v_other);
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

-- Raises what _conflict finds. _db/database.py makes it a Conflict.
CREATE FUNCTION postbus._refuse_conflict(p_messages postbus._outgoing[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_conflict text := postbus._conflict(p_messages);
BEGIN
    IF v_conflict IS NOT NULL THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = v_conflict;
    END IF;
END $$;

-- Whether the signal's id is stored with another value. It runs as its owner, since a publisher may read no signal.
CREATE FUNCTION postbus._signal_conflicts(p_task_id text, p_name text, p_id text, p_value text, p_unset text)
RETURNS boolean LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT postbus._differ(
        postbus._jsonb(value), postbus._jsonb(p_value), coalesce(unset, 'true')::jsonb, p_unset::jsonb, 0)
    FROM postbus._signals WHERE (task_id, name, signal_id) = (p_task_id, p_name, p_id)
$$;
