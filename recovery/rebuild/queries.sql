-- name: agents_with_state
SELECT name FROM postbus._agents WHERE per IS NOT NULL ORDER BY 1;

-- name: all_states
SELECT key, state FROM postbus._states WHERE agent = $1 AND tenant = $2 AND state IS NOT NULL ORDER BY key;

-- name: tenants_with_state
-- At most $2 of them.
SELECT DISTINCT tenant FROM postbus._states WHERE agent = $1 AND tenant > '' AND state IS NOT NULL ORDER BY 1 LIMIT $2;

-- name: states_of_keys
SELECT key, state, ordinal, imported FROM postbus._states WHERE agent = $1 AND tenant = $2 AND key = ANY ($3)
ORDER BY key;

-- name: lock_mailboxes
-- Until the transaction ends, no handler of these keys starts or commits.
SELECT postbus._lock_mailboxes(array(SELECT postbus._mailbox($1, $2, key) FROM unnest($3::text[]) key));

-- name: replace_states
-- Gives the keys $3 the states $4, and the ordinal $5 unless that is null.
SELECT postbus._replace_states($1, $2, $3, $4, $5);

-- name: mailboxes_with_history
SELECT tenant, key FROM (
    SELECT tenant, key FROM postbus.inbox WHERE agent = $1 AND ordinal IS NOT NULL
    UNION SELECT tenant, key FROM postbus._states WHERE agent = $1 AND ordinal > 0) used
WHERE tenant = coalesce($2, tenant) AND key = coalesce($3, key) ORDER BY 1, 2;

-- name: handled_messages
-- The next $5 messages that a mailbox handled after position $4, with their steps.
SELECT i.position, i.delivery_id, i.ordinal, i.attempts, i.started_at, i.message_id, i.task_id, i.tenant,
    m.type, m.topic, m.key AS message_key, m.sender, m.payload, m.untyped,
    array(SELECT e FROM postbus._entries e WHERE e.delivery_id = i.delivery_id ORDER BY e.position) AS entries
FROM postbus.inbox i LEFT JOIN postbus.outbox m USING (message_id)
WHERE i.agent = $1 AND i.tenant = $2 AND i.key = $3 AND i.ordinal IS NOT NULL AND i.position > $4
ORDER BY i.position LIMIT $5;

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
