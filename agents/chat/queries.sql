-- name: history_end
SELECT coalesce((SELECT max(seq) FROM postbus._chat_histories WHERE agent = $1 AND tenant = $2 AND key = $3), 0) AS seq;

-- name: history
-- The latest $5 entries up to $4, the newest first. $6 says whether the instance's own count. The entry $7
-- is left out.
SELECT h.own, coalesce(h.body, s.body) AS body
FROM postbus._chat_histories h CROSS JOIN LATERAL (SELECT body FROM postbus._chat_texts WHERE id = h.said OFFSET 0) s
WHERE h.agent = $1 AND h.tenant = $2 AND h.key = $3 AND h.seq <= $4 AND ($6 OR NOT h.own) AND h.said IS DISTINCT FROM $7
ORDER BY h.seq DESC LIMIT $5;

-- name: stopped_turns
-- Those of the instance ($1, $2, $3) that were in its queue ahead of the message $4.
SELECT t.task_id, t.message_id FROM postbus._chat_stopped_turns t
WHERE t.agent = $1 AND t.tenant = $2 AND t.key = $3
    AND (SELECT t.position < position OR t.due_at < due_at FROM postbus.outbox WHERE message_id = $4)
ORDER BY t.position;

-- name: entry
SELECT body FROM postbus._chat_texts WHERE id = $1 AND tenant = $2;

-- name: hold_hubs
SELECT pg_advisory_xact_lock_shared(hashtext('postbus.hubs'), hashtext($1 || $2));

-- name: broadcasting_hubs
SELECT name, members FROM postbus._chat_hubs
WHERE tenant = $1 AND key = $2 AND $3 = ANY (members) AND auto_broadcast ORDER BY name;

-- name: append
CALL postbus._chat_append($1, $2, $3, $4, $5, $6, $7, $8);

-- name: add_to_history
CALL postbus._chat_add_to_history($1, $2, $3, $4, $5, $6);

-- name: unobserved_message
-- $4 is the prefix of the hubs' topics.
SELECT d.message_id FROM postbus.dead_letters d
WHERE d.agent = $1 AND coalesce(d.tenant, '') = $2 AND d.key = $3 AND (d.type = 'postbus.Overheard' OR EXISTS (
    SELECT FROM postbus.messages m WHERE m.message_id = d.message_id AND starts_with(m.topic, $4))) LIMIT 1;

-- name: declared_participants
SELECT agent FROM postbus.subscriptions WHERE topic = 'postbus.sent-only' AND type = 'postbus.Turn';
