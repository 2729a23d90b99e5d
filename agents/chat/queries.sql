-- name: history_end
SELECT coalesce((SELECT max(seq) FROM postbus._chat_histories WHERE agent = $1 AND key = $2), 0) AS seq;

-- name: history
-- The latest $4 entries up to $3, the newest first. $5 says whether the instance's own count. The entry $6
-- is left out.
SELECT h.own, coalesce(h.body, s.body) AS body
FROM postbus._chat_histories h CROSS JOIN LATERAL (SELECT body FROM postbus._chat_texts WHERE id = h.said OFFSET 0) s
WHERE h.agent = $1 AND h.key = $2 AND h.seq <= $3 AND ($5 OR NOT h.own) AND h.said IS DISTINCT FROM $6
ORDER BY h.seq DESC LIMIT $4;

-- name: stopped_turns
-- Those of the instance ($1, $2) that were in its queue ahead of the message $3.
SELECT t.task_id, t.message_id FROM postbus._chat_stopped_turns t
WHERE t.agent = $1 AND t.key = $2
    AND (SELECT t.position < position OR t.due_at < due_at FROM postbus.outbox WHERE message_id = $3)
ORDER BY t.position;

-- name: entry
SELECT body FROM postbus._chat_texts WHERE id = $1;

-- name: hold_hubs
SELECT pg_advisory_xact_lock_shared(hashtext('postbus.hubs'), hashtext($1));

-- name: broadcasting_hubs
SELECT name, members FROM postbus._chat_hubs WHERE key = $1 AND $2 = ANY (members) AND auto_broadcast ORDER BY name;

-- name: append
CALL postbus._chat_append($1, $2, $3, $4, $5, $6, $7);

-- name: add_to_history
CALL postbus._chat_add_to_history($1, $2, $3, $4, $5);

-- name: unobserved_message
-- $3 is the prefix of the hubs' topics.
SELECT d.message_id FROM postbus.dead_letters d
WHERE d.agent = $1 AND d.key = $2 AND (d.type = 'postbus.Overheard' OR EXISTS (
    SELECT FROM postbus.messages m WHERE m.message_id = d.message_id AND starts_with(m.topic, $3))) LIMIT 1;

-- name: declared_participants
SELECT agent FROM postbus.subscriptions WHERE topic = 'postbus.sent-only' AND type = 'postbus.Turn';
