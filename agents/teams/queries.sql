-- name: conversation_key
-- No row if the task is missing, or is not of the tenant $4, which is empty for none and null for any. A null key if the
-- task is not one of the team $3, whose topic is $2.
SELECT (SELECT key FROM postbus.messages WHERE task_id = $1
    AND (topic = $2 OR recipient = $3 AND (sender = $3 OR message_id = 'postbus.start:' || $1)) LIMIT 1)
FROM postbus.tasks WHERE task_id = $1 AND ($4::text IS NULL OR coalesce(tenant, '') = $4);

-- name: published_at
SELECT published_at FROM postbus.messages WHERE message_id = $1;

-- name: task_under_way
SELECT FROM postbus.tasks WHERE task_id = $1 AND status IN ('running', 'waiting', 'paused');

-- name: unheard
-- What an ended task relayed within the conversation $2, and is withdrawn or about to be.
SELECT d.agent, d.key, m.payload FROM (
    SELECT message_id, agent, key FROM postbus.withdrawn WHERE task_id = $1 AND reason IN ('cancelled', 'timed_out')
    UNION ALL
    SELECT message_id, agent, key FROM postbus.pending
    WHERE task_id = $1 AND (SELECT status FROM postbus.tasks WHERE task_id = $1) IN ('cancelled', 'timed_out')
) d JOIN postbus.outbox m USING (message_id)
WHERE m.type = 'postbus.Overheard' AND starts_with(d.key || '/', $2 || '/') ORDER BY m.position;

-- name: task_messages
SELECT body FROM postbus._chat_texts WHERE task_id = $1 AND conversation = $2 ORDER BY position;

-- name: new_entries
-- Inner teams' entries come too, with no body: they say which turns' chunks are over.
SELECT s.seq, (SELECT caused_by FROM postbus.messages WHERE message_id = s.message_id) AS turn,
    (SELECT body FROM postbus._chat_texts WHERE id = s.id AND conversation = $2) AS body
FROM postbus._chat_entries s WHERE task_id = $1 AND seq > $3 ORDER BY seq;

-- name: questions
SELECT message_id, person, prompt, wait_id FROM postbus.questions WHERE task_id = $1 ORDER BY asked_at;

-- name: withdrawal_that_stalled
SELECT reason FROM postbus.withdrawn
WHERE task_id = $1 AND (SELECT status FROM postbus.tasks WHERE task_id = $1) = 'stalled'
    AND NOT EXISTS (SELECT FROM postbus.unrouted WHERE task_id = $1) ORDER BY withdrawn_at DESC LIMIT 1;

-- name: blocking_task
SELECT d.task_id FROM postbus.pending p JOIN postbus.dead_letters d USING (agent, key)
WHERE p.task_id = $1 AND p.status = 'blocked' AND p.key || '/' || p.agent = $2 AND d.task_id <> $1
    AND d.tenant IS NOT DISTINCT FROM p.tenant LIMIT 1;

-- name: histories
SELECT i.n, h.said, h.own, h.body FROM unnest($1::text[], $2::text[]) WITH ORDINALITY i (agent, key, n)
JOIN postbus._chat_histories h USING (agent, key) WHERE h.tenant = $3 ORDER BY h.seq;

-- name: entries
SELECT id, conversation, said_at, body FROM postbus._chat_texts WHERE id = ANY ($1) ORDER BY seq;

-- name: conversation_exists
SELECT FROM postbus._chat_entries WHERE conversation = $1 AND tenant = $2 LIMIT 1;

-- name: load_conversation
-- One statement, and the ids are the same each time, so a repeat after a lost answer adds nothing.
WITH said AS (
    INSERT INTO postbus._chat_entries (id, conversation, said_at, body, position, tenant)
    SELECT id, conversation, said_at, body, row_number() OVER (PARTITION BY conversation ORDER BY n), $10
    FROM unnest($1::uuid[], $2::text[], $3::timestamptz[], $4::text[])
        WITH ORDINALITY s (id, conversation, said_at, body, n)
    ORDER BY n ON CONFLICT (id) DO NOTHING RETURNING id
)
INSERT INTO postbus._chat_histories (said, agent, key, own, body, tenant)
SELECT id, agent, key, own, body, $10
FROM unnest($5::uuid[], $6::text[], $7::text[], $8::boolean[], $9::text[])
    WITH ORDINALITY h (id, agent, key, own, body, n)
WHERE id IN (SELECT id FROM said) ORDER BY n;
