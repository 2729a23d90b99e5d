-- The views: the stable interface for reading.

-- jsonb refuses U+0000, lone surrogates and huge numbers, which stored text may hold. The first two
-- show as U+FFFD; a value that still does not fit shows as one string.
CREATE FUNCTION postbus._jsonb(p_json text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN p_json::jsonb;
EXCEPTION WHEN data_exception OR program_limit_exceeded OR statement_too_complex THEN
    BEGIN
        RETURN regexp_replace(replace(p_json, '\\', '\u005c'),
            '\\u0000|\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]..', '\\ufffd', 'gi')::jsonb;
    EXCEPTION WHEN data_exception OR program_limit_exceeded OR statement_too_complex THEN
        RETURN to_jsonb(p_json);
    END;
END $$;

CREATE VIEW postbus.messages AS
SELECT message_id, task_id, topic, key, type, sender, caused_by, postbus._jsonb(payload) AS payload, published_at,
    recipient, priority
FROM postbus.outbox;

CREATE VIEW postbus.pending AS
SELECT d.message_id, d.task_id, d.agent, d.key,
    CASE
        WHEN d.state = 'running' THEN CASE
            WHEN EXISTS (SELECT FROM postbus._steps s WHERE s.delivery_id = d.id AND s.status = 'waiting' OFFSET 0)
            THEN 'waiting' ELSE 'running' END
        WHEN (SELECT postbus._is_paused(t) FROM postbus._tasks t WHERE t.task_id = d.task_id) THEN 'paused'
        WHEN d.run_at > statement_timestamp() + postbus._skipped() THEN CASE
            WHEN d.state = 'waiting' THEN 'waiting' WHEN d.runs > 0 THEN 'retrying' ELSE 'delayed' END
        WHEN d.mailbox IS NULL OR d.held THEN 'ready'
        ELSE coalesce(
            (SELECT CASE WHEN h.state IN ('dead', 'waiting', 'paused') THEN 'blocked' ELSE 'parked' END
             FROM postbus._deliveries h WHERE h.agent = d.agent AND h.key = d.key AND h.held),
            d.state)
    END COLLATE "default" AS status,
    d.attempts, nullif(d.run_at, 'infinity') AS run_at, d.worker, d.type, d.priority
FROM postbus._deliveries d WHERE d.state <> 'dead';

CREATE VIEW postbus.handled AS
SELECT message_id, task_id, agent, key, attempts, handled_at, started_at, worker, postbus._jsonb(reply) AS reply
FROM postbus.inbox;

CREATE VIEW postbus.dead_letters AS
SELECT d.message_id, d.task_id, d.agent, d.key, d.attempts, f.error, f.traceback, f.failed_at, d.type,
    (SELECT postbus._jsonb(payload) FROM postbus.outbox m WHERE m.message_id = d.message_id) AS payload
FROM postbus._deliveries d LEFT JOIN LATERAL (
    SELECT error, traceback, failed_at FROM postbus._failures WHERE delivery_id = d.id ORDER BY id DESC LIMIT 1
) f ON true
WHERE d.state = 'dead';

CREATE VIEW postbus.failures AS
SELECT message_id, task_id, agent, key, attempt, crashed, error, traceback, worker, started_at, failed_at
FROM postbus._failures;

CREATE VIEW postbus.withdrawn AS
SELECT message_id, task_id, agent, key, reason, withdrawn_at FROM postbus._withdrawn;

CREATE VIEW postbus.unrouted AS
SELECT m.message_id, m.task_id, m.topic, m.type, m.published_at, m.recipient
FROM postbus._unrouted u JOIN postbus.outbox m USING (message_id);

CREATE VIEW postbus.agent_states AS
SELECT agent, key, postbus._jsonb(state) AS state, updated_at FROM postbus._states;

CREATE VIEW postbus.usage AS
SELECT task_id, agent, sum(tokens)::bigint AS tokens, sum(cost) AS cost, max(at) AS updated_at
FROM postbus._usage GROUP BY task_id, agent;

CREATE VIEW postbus.subscriptions AS
SELECT topic, type, agent, key, created_at FROM postbus._subscriptions;

CREATE VIEW postbus.workers AS
SELECT name AS worker, host, pid, last_seen, started_at, array(SELECT jsonb_object_keys(handles)) AS agents
FROM postbus._workers
WHERE last_seen > statement_timestamp() - CASE WHEN postbus._is_connected(name) THEN interval '20s' ELSE '2s' END;

CREATE VIEW postbus.steps AS
SELECT s.message_id, s.task_id, s.agent, s.key, s.name, s.kind,
    CASE
        WHEN s.status = 'started' THEN CASE WHEN d.state = 'running' AND d.started_at <= s.started_at
            THEN 'running' ELSE 'outcome unknown' END
        WHEN s.status = 'waiting' AND d.id IS NULL THEN 'abandoned'
        ELSE s.status
    END AS status,
    postbus._jsonb(s.result) AS result, s.error, s.started_at, s.finished_at, s.wake_at, s.awaits,
    encode(substr(sha256(convert_to(concat_ws(E'\x1f', s.message_id, s.agent, s.key, s.name), 'UTF8')), 1, 16), 'hex')
        AS idempotency_key
FROM postbus._steps s LEFT JOIN postbus._deliveries d ON d.id = s.delivery_id;

-- The status of a task with no outcome and no pause. It stops at the first delivery that can run.
CREATE FUNCTION postbus._open_status(p_task_id text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN EXISTS (SELECT FROM postbus.pending
            WHERE task_id = p_task_id AND status IN ('ready', 'running', 'retrying', 'parked')) THEN 'running'
        WHEN EXISTS (SELECT FROM postbus.pending WHERE task_id = p_task_id AND status <> 'blocked') THEN 'waiting'
        WHEN EXISTS (SELECT FROM postbus._deliveries WHERE task_id = p_task_id AND state || '' = 'dead') THEN 'failed'
        WHEN EXISTS (SELECT FROM postbus._deliveries WHERE task_id = p_task_id) THEN 'waiting'
        ELSE 'stalled' END;
END $$;

CREATE VIEW postbus.tasks AS
SELECT t.task_id, s.status, postbus._jsonb(t.result) AS result, coalesce(t.error, f.error) AS error, t.created_at,
    coalesce(t.finished_at, f.failed_at) AS finished_at, t.deadline, t.spent_tokens AS tokens, t.spent_cost AS cost
FROM postbus._tasks t CROSS JOIN LATERAL (
    SELECT CASE WHEN t.outcome IS NOT NULL THEN t.outcome WHEN postbus._is_paused(t) THEN 'paused'
        ELSE postbus._open_status(t.task_id) END AS status OFFSET 0
) s LEFT JOIN LATERAL (
    SELECT agent || ': ' || error AS error, max(failed_at) OVER () AS failed_at FROM postbus.dead_letters l
    WHERE t.outcome IS NULL AND s.status = 'failed' AND l.task_id = t.task_id ORDER BY l.failed_at LIMIT 1
) f ON true;
