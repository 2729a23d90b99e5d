-- name: workers_started
SELECT FROM postbus.workers WHERE pid = ANY ($1) HAVING count(*) = cardinality($1);

-- name: other_workers
SELECT worker FROM postbus.workers WHERE 'demo.Indexer' = ANY (agents) AND pid <> ALL ($1);

-- name: hung_worker
SELECT worker, pid FROM postbus.pending JOIN postbus.workers USING (worker)
WHERE task_id = $1 AND agent = 'demo.Indexer' AND status = 'running'
    AND EXISTS (SELECT FROM postbus.steps WHERE task_id = $1 AND name = 'keywords' AND status = 'done');

-- name: crash_recorded
SELECT FROM postbus.failures WHERE task_id = $1 AND agent = 'demo.Indexer' AND crashed;

-- name: task_failed
SELECT FROM postbus.tasks WHERE task_id = $1 AND status = 'failed';

-- name: none_running
SELECT WHERE NOT EXISTS (SELECT FROM postbus.tasks WHERE task_id = ANY ($1) AND status = 'running');

-- name: writer_error
SELECT error FROM postbus.dead_letters WHERE task_id = ANY ($1) AND agent = 'demo.Writer' LIMIT 1;

-- name: usage
SELECT (SELECT count(*) FROM postbus.messages WHERE task_id = ANY ($1) AND type = 'demo.Draft') AS drafts,
    coalesce(sum(tokens), 0) AS tokens, coalesce(sum(cost), 0) AS cost FROM postbus.usage WHERE task_id = ANY ($1);

-- name: new_events
-- What has happened to the tasks $1, but the events $2.
SELECT * FROM (
    SELECT message_id AS id, published_at AS at, task_id, type AS kind,
        CASE type WHEN 'demo.Manuscript' THEN to_jsonb(topic) ELSE payload END AS detail
    FROM postbus.messages WHERE type IN ('demo.Manuscript', 'demo.SentBack', 'demo.Digest', 'DeliveryFailed')
    UNION ALL
    SELECT concat(message_id, agent, failed_at), failed_at - interval '1ms', task_id, 'failure', to_jsonb(f)
    FROM postbus.failures f
    UNION ALL
    SELECT task_id, finished_at, task_id, status, 'null' FROM postbus.tasks WHERE status = 'completed'
) events WHERE task_id = ANY ($1) AND id <> ALL ($2) ORDER BY at;

-- name: checks
-- Each count that the bus promises for the tasks $1. The task $2 hung in the worker $3, whose process $4 was killed.
-- The task $5 was replayed after $6 attempts. A text is submitted and routed, and has a digest and keywords: four
-- messages, and five deliveries, as two agents get the routed one. Each draft but an article's last is sent back.
WITH m AS (SELECT * FROM postbus.messages WHERE task_id = ANY ($1)),
h AS (SELECT * FROM postbus.handled WHERE task_id = ANY ($1)),
f AS (SELECT * FROM postbus.failures WHERE task_id = ANY ($1) AND agent = 'demo.Indexer'),
n AS (
    SELECT cardinality($1) AS tasks, count(*) FILTER (WHERE topic = 'demo.path.article') AS articles,
        count(*) FILTER (WHERE type = 'demo.SentBack') AS sent_back FROM m
)
SELECT label, found, expected FROM n, LATERAL (VALUES
    ('tasks completed', (SELECT count(*) FROM postbus.tasks WHERE task_id = ANY ($1) AND status = 'completed'), tasks),
    ('drafts: one for each article, one for each that was sent back',
        (SELECT count(*) FROM m WHERE type = 'demo.Draft'), articles + sent_back),
    ('messages: none lost, none doubled',
        (SELECT count(*) FROM m WHERE type LIKE 'demo.%'), 4 * tasks + articles + 2 * sent_back),
    ('deliveries handled, each once',
        (SELECT count(*) FROM h WHERE agent LIKE 'demo.%'), 5 * tasks + articles + 2 * sent_back),
    ('deliveries pending, dead, withdrawn or unrouted', (SELECT count(*) FROM (
        SELECT task_id FROM postbus.pending UNION ALL SELECT task_id FROM postbus.dead_letters
        UNION ALL SELECT task_id FROM postbus.withdrawn UNION ALL SELECT task_id FROM postbus.unrouted
    ) unfinished WHERE task_id = ANY ($1)), 0),
    ('hung delivery taken from the killed worker',
        (SELECT count(*) FROM f WHERE task_id = $2 AND crashed AND worker = $3), 1),
    ('finished by the other worker, with the step that the killed one stored',
        (SELECT count(*) FROM h WHERE task_id = $2 AND agent = 'demo.Indexer' AND worker <> $3 AND EXISTS (
            SELECT FROM m WHERE task_id = $2 AND type = 'demo.Keywords'
                AND payload -> 'picked_by' = to_jsonb($4::int))), 1),
    ('failed attempts still on record after the replay',
        (SELECT count(*) FROM f WHERE task_id = $5 AND NOT crashed), $6::bigint)
) checks (label, found, expected);
