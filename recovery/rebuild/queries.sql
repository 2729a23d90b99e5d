-- name: agents_with_state
SELECT name FROM postbus._agents WHERE per IS NOT NULL ORDER BY 1;

-- name: all_states
SELECT key, state FROM postbus._states WHERE agent = $1 AND state IS NOT NULL ORDER BY key;

-- name: states_of_keys
SELECT key, state, ordinal, imported FROM postbus._states WHERE agent = $1 AND key = ANY ($2) ORDER BY key;

-- name: lock_mailboxes
-- Until the transaction ends, no handler of these keys starts or commits.
SELECT postbus._lock_mailboxes(array(SELECT postbus._mailbox($1, '', key) FROM unnest($2::text[]) key));

-- name: replace_states
-- Gives the keys $2 the states $3, and the ordinal $4 unless that is null.
SELECT postbus._replace_states($1, '', $2, $3, $4);

-- name: keys_with_history
SELECT key FROM postbus.inbox WHERE agent = $1 AND ordinal IS NOT NULL AND key = coalesce($2, key)
UNION SELECT key FROM postbus._states WHERE agent = $1 AND ordinal > 0 AND key = coalesce($2, key)
ORDER BY 1;

-- name: handled_messages
-- The next $4 messages that a mailbox handled after position $3, with their steps.
SELECT i.position, i.delivery_id, i.ordinal, i.attempts, i.started_at, i.message_id, i.task_id,
    m.type, m.topic, m.key AS message_key, m.sender, m.payload, m.untyped,
    array(SELECT e FROM postbus._entries e WHERE e.delivery_id = i.delivery_id ORDER BY e.position) AS entries
FROM postbus.inbox i LEFT JOIN postbus.outbox m USING (message_id)
WHERE i.agent = $1 AND i.key = $2 AND i.ordinal IS NOT NULL AND i.position > $3 ORDER BY i.position LIMIT $4;

-- name: types_of_agent
SELECT types FROM postbus._agents WHERE name = $1;

-- name: past_messages
-- The messages of the types $1, since the instant $2 or else for the last $3 seconds. An unrouted message needs no
-- backfill: it is delivered when its subscription appears.
SELECT message_id FROM postbus.outbox m
WHERE type = ANY ($1) AND recipient IS NULL
    AND published_at >= coalesce($2, (SELECT postbus._clock() - make_interval(secs => $3)), '-infinity')
    AND NOT EXISTS (SELECT FROM postbus._unrouted u WHERE u.message_id = m.message_id)
    AND NOT EXISTS (SELECT FROM postbus._tasks t WHERE t.task_id = m.task_id AND outcome IN ('cancelled', 'timed_out'))
ORDER BY position;

-- name: lock_routing
SELECT postbus._lock_routing();

-- name: deliver_late
SELECT delivered FROM postbus._deliver_late($1, $2, true);
