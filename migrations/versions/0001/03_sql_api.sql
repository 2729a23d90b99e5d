-- Publishing from SQL, for any language and any trigger.

CREATE FUNCTION postbus._checked(p_what text, p_value text, p_limit integer) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF p_value = '' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('postbus: %s is empty; pass a value.', p_what);
    ELSIF octet_length(p_value) > p_limit THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'postbus: %s has %s bytes, and the limit is %s; pass a shorter one.',
            p_what, octet_length(p_value), p_limit);
    END IF;
    RETURN p_value;
END $$;

CREATE FUNCTION postbus._publish_one(
    p_id text, p_type text, p_payload text, p_topic text, p_key text, p_task_id text
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    m postbus._message;
BEGIN
    m.message_id := p_id;
    m.type := postbus._checked('type', coalesce(p_type, ''), 200);
    m.payload := postbus._checked('payload', coalesce(p_payload, ''), 67108864)::json;
    m.topic := postbus._checked('topic', coalesce(p_topic, p_type), 1000);
    m.task_id := postbus._checked('task_id', p_task_id, 1000);
    m.key := postbus._checked('key', coalesce(p_key, p_task_id, 'default'), 1000);
    IF right(m.topic, 1) = '*' THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'postbus: the topic %L ends in *, which only a subscription may; name one topic.', m.topic);
    END IF;
    PERFORM postbus._relay(ARRAY[m], true);
    RETURN p_id;
END $$;

-- The payload may be text, json or jsonb. A bare literal resolves to text.
DO $do$
DECLARE
    v_type text;
BEGIN
    FOREACH v_type IN ARRAY ARRAY['text', 'json', 'jsonb'] LOOP
        EXECUTE format($f$
CREATE FUNCTION postbus.publish(
    type text, payload %1$s, topic text DEFAULT NULL, key text DEFAULT NULL,
    task_id text DEFAULT NULL, id text DEFAULT NULL
) RETURNS text LANGUAGE sql AS $$
    SELECT postbus._publish_one(
        coalesce(postbus._checked('id', id, 1000), gen_random_uuid()::text), type, payload::text, topic, key, task_id)
$$;

CREATE FUNCTION postbus.start(
    type text, payload %1$s, topic text DEFAULT NULL, key text DEFAULT NULL, task_id text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    task_id := coalesce(task_id, gen_random_uuid()::text);
    PERFORM postbus._publish_one('postbus.start:' || task_id, type, payload::text, topic, key, task_id);
    RETURN task_id;
END $$;
$f$, v_type);
    END LOOP;
END $do$;
