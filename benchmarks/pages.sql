-- A week of reports, as the engine would have stored them. Each task has ten messages, and the fate of its last
-- delivery makes its status. pages.py fills in the temporary table `wanted` first.

SELECT postbus._register_agents('[
    {"name": "Planner", "types": ["ReportRequested"], "holds": false, "subscriptions": [["ReportRequested", "ReportRequested"]]},
    {"name": "Writer", "types": ["SectionPlanned"], "holds": false, "subscriptions": [["SectionPlanned", "SectionPlanned"]]},
    {"name": "Editor", "per": "task", "types": ["SectionWritten"], "holds": false,
        "subscriptions": [["SectionWritten", "SectionWritten"]]},
    {"name": "Reviewer", "types": ["ReportDrafted"], "holds": false, "subscriptions": [["ReportDrafted", "ReportDrafted"]]}]');

CREATE TEMPORARY TABLE job AS
SELECT n, 'report-' || n AS task_id, now() - interval '1 minute' - interval '7 days' * (1 - n::float8 / tasks) AS at,
    CASE WHEN abs(hashint4(n) % 100) < unfinished THEN
        (ARRAY['waiting', 'waiting', 'waiting', 'waiting', 'dead', 'dead', 'ready', 'retrying', 'unrouted', 'paused'])[1 + n % 10]
    ELSE coalesce((ARRAY['cancelled', 'timed_out', 'failed'])[1 + n % 150], 'completed') END AS fate
FROM wanted, generate_series(1, tasks) n;

-- The last job is a big one: its plan has 10,000 sections, which are not joined.
CREATE TEMPORARY TABLE mail AS
SELECT j.*, i, j.at + i * interval '1 millisecond' AS sent,
    CASE i WHEN 0 THEN 'postbus.start:' || task_id ELSE md5(n || '/' || i)::uuid::text END AS message_id,
    CASE WHEN i = 0 THEN NULL WHEN stage = 2 THEN 'postbus.start:' || task_id
        ELSE md5(n || '/' || CASE i WHEN 9 THEN 8 ELSE i - 4 END)::uuid::text END AS caused_by,
    stage, (ARRAY['ReportRequested', 'SectionPlanned', 'SectionWritten', 'ReportDrafted'])[stage] AS type,
    (ARRAY[NULL, 'Planner', 'Writer', 'Editor'])[stage] AS sender,
    (ARRAY['Planner', 'Writer', 'Editor', 'Reviewer'])[stage] AS agent,
    CASE WHEN i <> 9 OR fate IN ('completed', 'failed') THEN 'handled' ELSE fate END AS lot,
    n::bigint * 10 + i AS delivery_id
FROM job j, generate_series(0, CASE n WHEN (SELECT tasks FROM wanted) THEN 10005 ELSE 9 END) i,
    LATERAL (SELECT CASE WHEN i = 0 THEN 1 WHEN i = 9 THEN 4 WHEN i BETWEEN 5 AND 8 THEN 3 ELSE 2 END AS stage) s;

INSERT INTO postbus._tasks (
    task_id, key, created_at, deadline, finished_at, outcome, result, error, stall_reported, paused_by_hand, spent_tokens,
    spent_cost)
SELECT task_id, task_id, at, CASE fate WHEN 'timed_out' THEN at + interval '20 seconds' END,
    CASE WHEN has_ended THEN at + interval '20 seconds' END, CASE WHEN has_ended THEN fate END,
    CASE fate WHEN 'completed' THEN format('{"url": "https://example.com/reports/%s", "words": %s}', n, 900 + n % 700) END,
    CASE fate WHEN 'failed' THEN 'The sources contradict each other.' WHEN 'timed_out' THEN 'The deadline passed.' END,
    fate = 'unrouted', fate = 'paused', 5200, 0.04
FROM job, LATERAL (SELECT fate IN ('completed', 'failed', 'cancelled', 'timed_out') AS has_ended) e;

INSERT INTO postbus.outbox (
    published_at, depth, priority, wants_reply, after_end, message_id, task_id, topic, key, type, sender, sender_key,
    caused_by, payload)
SELECT sent, stage - 1, 0, false, false, message_id, task_id, CASE lot WHEN 'unrouted' THEN 'drafts' ELSE type END,
    task_id, type, sender, CASE WHEN i > 0 THEN task_id END, caused_by,
    format('{"report": %s, "section": %s, "text": "%s"}', n, i, repeat(md5(message_id) || ' ', 6))
FROM mail;

INSERT INTO postbus.inbox (delivery_id, started_at, handled_at, ordinal, attempts, message_id, agent, key, task_id, worker)
SELECT delivery_id, sent, sent + interval '2 seconds', CASE stage WHEN 3 THEN i - 4 END, 1, message_id, agent, task_id,
    task_id, 'worker-1'
FROM mail WHERE lot = 'handled';

INSERT INTO postbus._steps (
    delivery_id, started_at, finished_at, name, kind, status, message_id, task_id, agent, key, awaits, result)
SELECT delivery_id, sent, sent + interval '1 second', 'write', 'step', 'done', message_id, task_id, agent, task_id, NULL,
    to_json(repeat(md5(message_id), 4))::text
FROM mail WHERE stage = 2
UNION ALL
SELECT delivery_id, sent, NULL, 'signal:decision', 'signal', 'waiting', message_id, task_id, agent, task_id, 'decision', NULL
FROM mail WHERE lot = 'waiting';

INSERT INTO postbus._deliveries (
    id, queued_at, run_at, started_at, attempts, runs, priority, wants_reply, after_end, state, message_id, task_id, agent,
    key, type, place)
SELECT delivery_id, sent, CASE lot WHEN 'waiting' THEN 'infinity' WHEN 'retrying' THEN now() + interval '1 day' ELSE sent END,
    CASE WHEN attempts > 0 OR lot = 'waiting' THEN sent END, attempts, attempts + (lot = 'waiting')::integer, 0, false,
    false, replace(lot, 'retrying', 'ready'), message_id, task_id, agent, task_id, type, delivery_id
FROM mail, LATERAL (SELECT CASE lot WHEN 'dead' THEN 5 WHEN 'retrying' THEN 2 ELSE 0 END AS attempts) a
WHERE lot IN ('waiting', 'dead', 'ready', 'retrying', 'paused');

INSERT INTO postbus._failures (
    delivery_id, started_at, failed_at, attempt, crashed, message_id, task_id, agent, key, worker, error, traceback)
SELECT id, queued_at, queued_at + attempt * interval '1 second', attempt, false, message_id, task_id, agent, key, 'worker-1',
    format((ARRAY['RateLimitError: 429 from the model, request req_%s', 'KeyError: ''source-%s''',
        'TimeoutError: the search took too long'])[1 + id % 3], id),
    repeat(E'  File "app.py", line 40, in on_draft\n', 20)
FROM postbus._deliveries, generate_series(1, attempts) attempt;

INSERT INTO postbus._withdrawn (delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason)
SELECT delivery_id, sent, 0, message_id, agent, task_id, task_id, lot FROM mail WHERE lot IN ('cancelled', 'timed_out');

INSERT INTO postbus._unrouted (position, message_id, topic, type, overheard, checked)
SELECT position, message_id, topic, type, false, true FROM postbus.outbox WHERE topic = 'drafts';

INSERT INTO postbus._states (updated_at, ordinal, agent, key, state)
SELECT at, 4, 'Editor', task_id, '{"sections": [1, 2, 3, 4]}' FROM job;

INSERT INTO postbus._signals (sent_at, taken_at, task_id, name, signal_id, value, actor)
SELECT at, at, task_id, 'decision', task_id, '{"approved": true}', 'ann' FROM job WHERE fate = 'completed';

INSERT INTO postbus._usage (at, tokens, task_id, agent, cost)
SELECT at, 2600, task_id, agent, 0.02 FROM job, unnest(ARRAY['Planner', 'Writer']) agent;

INSERT INTO postbus._chat_entries (id, said_at, position, conversation, task_id, message_id)
SELECT gen_random_uuid(), sent, i - 4, task_id, task_id, message_id FROM mail WHERE stage = 3 AND n % 10 = 1;

INSERT INTO postbus._samples (at, published, handled, failed, backlog, oldest_wait)
SELECT now() - interval '7 days' + i * interval '10 seconds', tasks * 10.0 * i / 60480, tasks * 9.5 * i / 60480, i / 6,
    i % 500, i % 90
FROM wanted, generate_series(0, 60479) i;
