-- The public interface: the views for reading, and publishing from SQL.

-- Every message, whatever became of it.
CREATE VIEW postbus.messages AS
SELECT message_id, task_id, topic, key, type, sender, caused_by, postbus._jsonb(payload) AS payload, published_at,
    recipient, priority, nullif(tenant, '') AS tenant
FROM postbus.outbox;

-- The deliveries that have yet to be handled. Their status is worked out from the delivery, its task and its mailbox.
CREATE VIEW postbus.pending AS
SELECT d.message_id, d.task_id, d.agent, d.key,
    CASE
        WHEN d.state = 'running' THEN CASE
            WHEN EXISTS (SELECT FROM postbus._steps s WHERE s.delivery_id = d.id AND s.status = 'waiting' OFFSET 0)
            THEN 'waiting' ELSE 'running' END
        WHEN NOT d.stopping AND (SELECT postbus._is_paused(t) FROM postbus._tasks t WHERE t.task_id = d.task_id) THEN 'paused'
        WHEN d.run_at > statement_timestamp() + postbus._skipped() THEN CASE
            WHEN d.state = 'waiting' THEN 'waiting' WHEN d.runs > 0 THEN 'retrying' ELSE 'delayed' END
        WHEN d.mailbox IS NULL OR d.held THEN 'ready'
        ELSE coalesce(
            (SELECT CASE WHEN h.state IN ('dead', 'waiting', 'paused') THEN 'blocked' ELSE 'parked' END
             FROM postbus._deliveries h
             WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND h.held),
            d.state)
    END COLLATE "default" AS status,
    d.attempts, nullif(d.run_at, 'infinity') AS run_at, d.worker, d.type, d.priority, nullif(d.tenant, '') AS tenant
FROM postbus._deliveries d WHERE d.state <> 'dead';

-- The deliveries whose handlers committed.
CREATE VIEW postbus.handled AS
SELECT message_id, task_id, agent, key, attempts, handled_at, started_at, worker, postbus._jsonb(reply) AS reply,
    nullif(tenant, '') AS tenant
FROM postbus.inbox;

-- The deliveries that wait for a person, each with its last failure.
CREATE VIEW postbus.dead_letters AS
SELECT d.message_id, d.task_id, d.agent, d.key, d.attempts, f.error, f.traceback, f.failed_at, d.type,
    (SELECT postbus._jsonb(payload) FROM postbus.outbox m WHERE m.message_id = d.message_id) AS payload,
    nullif(d.tenant, '') AS tenant
FROM postbus._deliveries d LEFT JOIN LATERAL (
    SELECT error, traceback, failed_at FROM postbus._failures WHERE delivery_id = d.id ORDER BY id DESC LIMIT 1
) f ON true
WHERE d.state = 'dead';

-- Every failed attempt and crash.
CREATE VIEW postbus.failures AS
SELECT message_id, task_id, agent, key, attempt, crashed, error, traceback, worker, started_at, failed_at,
    (SELECT nullif(tenant, '') FROM postbus.outbox m WHERE m.message_id = f.message_id) AS tenant
FROM postbus._failures f;

-- The deliveries that will never run: cancelled, timed out, discarded or dropped.
CREATE VIEW postbus.withdrawn AS
SELECT message_id, task_id, agent, key, reason, withdrawn_at,
    (SELECT nullif(tenant, '') FROM postbus.outbox m WHERE m.message_id = w.message_id) AS tenant
FROM postbus._withdrawn w;

-- The messages that no subscription has taken yet.
CREATE VIEW postbus.unrouted AS
SELECT m.message_id, m.task_id, m.topic, m.type, m.published_at, m.recipient, nullif(m.tenant, '') AS tenant
FROM postbus._unrouted u JOIN postbus.outbox m USING (message_id);

-- The committed state of each agent instance.
CREATE VIEW postbus.agent_states AS
SELECT agent, key, postbus._jsonb(state) AS state, updated_at, nullif(tenant, '') AS tenant FROM postbus._states;

-- Every charge. It is in two parts so that a condition on `tenant` can use the index.
CREATE VIEW postbus.spending AS
SELECT at, tenant, task_id, agent, key, step, model, input_tokens, output_tokens, tokens, cost
FROM postbus._usage WHERE tenant <> ''
UNION ALL
SELECT at, NULL, task_id, agent, key, step, model, input_tokens, output_tokens, tokens, cost
FROM postbus._usage WHERE tenant = '';

-- What each agent has spent in each task, and for each tenant outside tasks.
CREATE VIEW postbus.usage AS
SELECT task_id, agent, sum(tokens)::bigint AS tokens, coalesce(sum(cost), 0) AS cost, max(at) AS updated_at,
    min(model) FILTER (WHERE cost IS NULL) AS unpriced_model, nullif(u.tenant, '') AS tenant
FROM postbus._usage u GROUP BY task_id, agent, u.tenant;

-- The subscriptions that handlers declare, and those made at run time.
CREATE VIEW postbus.subscriptions AS
SELECT topic, type, agent, key, created_at FROM postbus._subscribers;

-- The workers that are running, in Python or over HTTP.
CREATE VIEW postbus.workers AS
SELECT name AS worker, host, pid, last_seen, started_at, array(SELECT jsonb_object_keys(handles)) AS agents
FROM postbus._workers
WHERE last_seen > statement_timestamp() - CASE WHEN postbus._is_connected(name) THEN interval '20s' ELSE '2s' END
UNION ALL
SELECT name, host, NULL, last_seen, started_at, array(SELECT jsonb_object_keys(handles))
FROM postbus._live_http_workers;

-- With the steps that were settled as not done, until they begin again.
CREATE VIEW postbus._all_steps AS
SELECT * FROM postbus._steps
UNION ALL
SELECT * FROM postbus._steps_not_done n
WHERE NOT EXISTS (SELECT FROM postbus._steps s WHERE s.delivery_id = n.delivery_id AND s.name = n.name OFFSET 0);

-- The entries that people see, each with a status that also depends on its delivery. A step's failed attempt shows as
-- the rest after it, which has its error.
CREATE VIEW postbus._step_statuses AS
SELECT s.*, CASE
    WHEN s.status = 'started' THEN CASE WHEN d.state = 'running' AND d.started_at <= s.started_at AND s.raised IS NULL
        THEN 'running' ELSE 'outcome unknown' END
    WHEN s.status = 'waiting' AND d.id IS NULL THEN 'abandoned'
    ELSE s.status END AS shown_status,
    CASE WHEN s.kind = 'sleep' AND s.subject = 'retry' THEN 'retry' ELSE s.kind END AS shown_kind
FROM postbus._all_steps s LEFT JOIN postbus._deliveries d ON d.id = s.delivery_id WHERE s.kind NOT IN ('value', 'run');

-- What the steps have in common that do the same work. A name is unique in its run, so it may hold a counter, a digest
-- or any text. The subject is the step's function: see _engine/steps.py, and the adapters for what they put there.
CREATE FUNCTION postbus._step_label(p_name text, p_subject text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN p_name ^@ 'postbus.' THEN p_name
        -- The turn of a member of an AutoGen team, or a call in it.
        WHEN p_name ~ '^[^/:]+:[0-9a-f]{8}-[0-9a-f]{4}(/|$)' AND (p_subject IS NULL OR p_name ~ '#\d+$')
        THEN concat_ws(' ', split_part(p_name, ':', 1), p_subject)
        WHEN p_subject IS NULL OR p_subject ~ '<lambda>' OR p_name ~ '^(cancel|replay):|^join:standing$'
        THEN coalesce(substring(p_name FROM '^[^\s\d:/#@.=(\[-]*[^\s\d:/#@.=(\[_-]'), 'step')
        -- An assistant's is its agent run and what that does, as in `writer/1/ask:call_7/critic#2 model`.
        WHEN p_subject ~ ' ' THEN regexp_replace(regexp_replace(p_subject, '^.*/\d+/[^/]+/', ''), '[@#+].* ', ' ')
        ELSE regexp_replace(p_subject, '^.*<locals>\.', '') END
$$;

-- Steps and waits. _engine/context.py computes the same idempotency key.
CREATE VIEW postbus.steps AS
SELECT s.message_id, s.task_id, s.agent, s.key, s.name, s.shown_kind AS kind, s.shown_status AS status,
    postbus._jsonb(s.result) AS result, s.error, s.started_at, s.finished_at, s.wake_at, s.awaits,
    postbus._step_key(s.message_id, s.agent, s.key, s.name) COLLATE "default" AS idempotency_key,
    CASE s.kind WHEN 'step' THEN postbus._step_label(s.name, s.subject) ELSE s.shown_kind END AS label,
    (SELECT nullif(tenant, '') FROM postbus.outbox m WHERE m.message_id = s.message_id) AS tenant
FROM postbus._step_statuses s;

-- The status of a task with no outcome and no pause. It stops at the first delivery that can run.
CREATE FUNCTION postbus._open_status(p_task_id text) RETURNS text LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN CASE
        WHEN EXISTS (SELECT FROM postbus.pending
            WHERE task_id = p_task_id AND status IN ('ready', 'running', 'retrying', 'parked')) THEN 'running'
        WHEN EXISTS (SELECT FROM postbus.pending WHERE task_id = p_task_id AND status <> 'blocked') THEN 'waiting'
        WHEN EXISTS (SELECT FROM postbus._deliveries WHERE task_id = p_task_id AND state || '' = 'dead') THEN 'failed'
        WHEN EXISTS (SELECT FROM postbus._deliveries WHERE task_id = p_task_id) THEN 'waiting'
        WHEN EXISTS (SELECT FROM postbus._open_child(p_task_id)) THEN 'waiting'
        ELSE 'stalled' END;
END $$;

-- Tasks. A status is derived from the deliveries, not counted, so that publishers need lock no task.
CREATE VIEW postbus.tasks AS
SELECT t.task_id, s.status, postbus._jsonb(t.result) AS result, coalesce(t.error, f.error) AS error, t.created_at,
    coalesce(t.finished_at, f.failed_at) AS finished_at, t.deadline, t.spent_tokens AS tokens, t.spent_cost AS cost,
    t.unpriced_model, t.parent_id,
    (SELECT postbus._jsonb(value) FROM postbus._progress p WHERE p.task_id = t.task_id) AS progress,
    nullif(t.tenant, '') AS tenant
FROM postbus._tasks t CROSS JOIN LATERAL (
    SELECT CASE WHEN t.outcome IS NOT NULL THEN t.outcome WHEN postbus._is_paused(t) THEN 'paused'
        ELSE postbus._open_status(t.task_id) END AS status OFFSET 0
) s LEFT JOIN LATERAL (
    SELECT agent || ': ' || error AS error, max(failed_at) OVER () AS failed_at FROM postbus.dead_letters l
    WHERE t.outcome IS NULL AND s.status = 'failed' AND l.task_id = t.task_id ORDER BY l.failed_at LIMIT 1
) f ON true;

-- Returns the value if it is within the limits of _model/checks.py, and raises otherwise.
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

-- What `publish` and `start` share: it checks the arguments, and relays the message.
CREATE FUNCTION postbus._publish_from_sql(
    p_id text, p_type text, p_payload text, p_topic text, p_key text, p_task_id text, p_to text, p_tenant text
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    m postbus._outgoing;
BEGIN
    m.message_id := p_id;
    m.type := postbus._checked('type', coalesce(p_type, ''), 200);
    m.payload := postbus._checked('payload', coalesce(p_payload, ''), 67108864)::json;
    m.topic := postbus._checked('topic', coalesce(p_topic, p_type), 1000);
    m.task_id := postbus._checked('task_id', p_task_id, 1000);
    m.key := postbus._checked('key', coalesce(p_key, p_task_id, 'default'), 1000);
    m.recipient := postbus._checked('to_agent', p_to, 200);
    m.tenant := postbus._checked('tenant', p_tenant, 200);
    m.wants_reply := p_to IS NOT NULL;
    m.settings := '{"untyped": true, "origin": {}}';
    IF p_tenant ~ '^\s+$' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'postbus: tenant is blank; pass a value.';
    ELSIF p_to IS NOT NULL AND p_topic IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'postbus: a task goes to one agent or to a topic''s subscribers; pass to_agent or topic, not both.';
    ELSIF right(m.topic, 1) = '*' THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'postbus: the topic %L ends in *, which only a subscription may; name one topic.', m.topic);
    END IF;
    PERFORM postbus._relay_batch(ARRAY[m], true);
    RETURN p_id;
END $$;

-- Publishes in the caller's transaction, and returns the message's id. The payload may be text, json or jsonb; a bare
-- literal resolves to text.
CREATE FUNCTION postbus.publish(
    type text, payload text, topic text DEFAULT NULL, key text DEFAULT NULL,
    task_id text DEFAULT NULL, id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus._publish_from_sql(
    coalesce(postbus._checked('id', id, 1000), gen_random_uuid()::text), type, payload, topic, key, task_id, NULL,
    tenant) $$;

CREATE FUNCTION postbus.publish(
    type text, payload json, topic text DEFAULT NULL, key text DEFAULT NULL,
    task_id text DEFAULT NULL, id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus.publish(type, payload::text, topic, key, task_id, id, tenant) $$;

CREATE FUNCTION postbus.publish(
    type text, payload jsonb, topic text DEFAULT NULL, key text DEFAULT NULL,
    task_id text DEFAULT NULL, id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus.publish(type, payload::text, topic, key, task_id, id, tenant) $$;

-- Like `publish`, for the first message of a task. Returns the task's id. With to_agent, that agent's reply completes it.
CREATE FUNCTION postbus.start(
    type text, payload text, topic text DEFAULT NULL, key text DEFAULT NULL, task_id text DEFAULT NULL,
    to_agent text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    task_id := coalesce(task_id, gen_random_uuid()::text);
    PERFORM postbus._publish_from_sql(
        'postbus.start:' || task_id, type, payload, topic, key, task_id, to_agent, tenant);
    RETURN task_id;
END $$;

CREATE FUNCTION postbus.start(
    type text, payload json, topic text DEFAULT NULL, key text DEFAULT NULL, task_id text DEFAULT NULL,
    to_agent text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus.start(type, payload::text, topic, key, task_id, to_agent, tenant) $$;

CREATE FUNCTION postbus.start(
    type text, payload jsonb, topic text DEFAULT NULL, key text DEFAULT NULL, task_id text DEFAULT NULL,
    to_agent text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus.start(type, payload::text, topic, key, task_id, to_agent, tenant) $$;
