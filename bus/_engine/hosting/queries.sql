-- name: agent_names
SELECT array(SELECT name FROM postbus._agents WHERE name ^@ $1 ORDER BY name);

-- name: has_work
-- $1 are prefixes of agents' names. A parked delivery waits for one that is ready or running, and one that no live
-- worker can take would never end.
SELECT EXISTS (
    SELECT FROM postbus._workers w, jsonb_each(w.handles) h (agent, types)
    WHERE h.agent ^@ ANY ($1::text[]) AND (
        SELECT true FROM postbus._deliveries d
        WHERE d.agent = h.agent AND h.types ?| ARRAY[d.type, '*'] AND d.state IN ('ready', 'running') LIMIT 1));

-- name: state_keys
SELECT array(SELECT key FROM postbus._states WHERE agent = $1 AND tenant = $2 ORDER BY key);

-- name: state
SELECT state FROM postbus._states WHERE agent = $1 AND tenant = $2 AND key = $3;

-- name: replace_state
SELECT postbus._replace_states($1, $2, ARRAY[$3], ARRAY[$4], NULL);

-- name: first_message
SELECT coalesce(m.topic, ''), coalesce(m.key, ''), coalesce(m.type, ''), coalesce(m.payload, ''), m.recipient, t.status,
    coalesce(t.tenant, '')
FROM postbus.tasks t LEFT JOIN postbus.outbox m ON m.message_id = 'postbus.start:' || $1 WHERE t.task_id = $1;

-- name: first_message_holder
SELECT d.runs, w.beats FROM postbus._deliveries d JOIN postbus._workers w ON w.name = d.worker
WHERE d.task_id = $1 AND d.message_id = 'postbus.start:' || $1 AND d.state = 'running';

-- name: first_message_step
SELECT result FROM postbus._steps WHERE task_id = $1 AND message_id = 'postbus.start:' || $1 AND name = $2;

-- name: first_message_error
SELECT error FROM postbus.dead_letters WHERE task_id = $1 AND message_id = 'postbus.start:' || $1;

-- name: count_failures
SELECT count(*) FROM postbus._failures WHERE delivery_id = $1 AND NOT crashed;

-- name: step_results
SELECT result FROM postbus._steps WHERE delivery_id = $1 AND kind = $2 ORDER BY position;

-- name: inherit_steps
UPDATE postbus._steps SET delivery_id = $2, message_id = $3, excused = excused OR $4
WHERE delivery_id = $1 AND (kind = 'step' OR within IS NOT NULL);

-- name: replies
SELECT message_id, reply FROM postbus.inbox WHERE message_id = ANY ($1) AND reply IS NOT NULL ORDER BY message_id;

-- name: break_cycle
-- Withdraws the request $2 if it waits for one of the deliveries $1. The bus finds a plain cycle of requests itself.
-- A cycle that passes through a call back shows only as a path to an earlier caller.
SELECT postbus._withdraw_deliveries(array(SELECT id FROM postbus._deliveries WHERE message_id = $2 AND wants_reply),
    format('Wait cycle: %s. Each holds its mailbox while it waits for the next.', path))
FROM unnest($1::bigint[]) caller, postbus._wait_cycle(caller, $2) path WHERE path IS NOT NULL LIMIT 1;

-- name: send_signal
SELECT postbus._send_signal($1, $2, $3, $4, NULL)
WHERE NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = $1 AND tenant <> $5);

-- name: send_signal_if_claimed
SELECT postbus._send_signal(task_id, $3, $4, $5, NULL) FROM postbus._deliveries WHERE id = $1 AND token = $2;

-- name: signals
-- For a Watcher. An id is the JSON of [task, name, how many values to wait for].
SELECT id, found FROM unnest($1::text[]) id, LATERAL (
    SELECT coalesce(array_agg(value ORDER BY position), '{}') AS found FROM postbus._signals
    WHERE task_id = id::jsonb ->> 0 AND name = id::jsonb ->> 1
) s WHERE cardinality(found) >= (id::jsonb ->> 2)::integer;

-- name: has_ended_without_signal
SELECT NOT EXISTS (SELECT FROM postbus._deliveries WHERE id = $1 AND state <> 'dead')
    AND NOT EXISTS (SELECT FROM postbus._signals WHERE task_id = $2 AND name = $3);

-- name: is_claimed
SELECT EXISTS (SELECT FROM postbus._deliveries WHERE id = $1 AND token = $2);

-- name: has_mail
SELECT EXISTS (SELECT FROM postbus._deliveries
    WHERE agent = ANY ($1) AND tenant = $2 AND key = $3 AND state IN ('ready', 'running'));

-- name: count_unclaimed
-- $1 are prefixes of agents' names.
SELECT count(DISTINCT message_id) FROM postbus._deliveries
WHERE agent ^@ ANY ($1::text[]) AND state NOT IN ('running', 'dead');

-- name: stopped_message
-- No row unless it is of one of the types $2. The columns are named as in a claim.
SELECT message_id, task_id, type, topic, key AS message_key, sender, payload, untyped, unchecked
FROM postbus.outbox WHERE message_id = $1 AND type = ANY ($2);

-- name: stopped_steps
SELECT name, status = 'done' AS is_done, result FROM postbus._steps
WHERE delivery_id = (SELECT delivery_id FROM postbus._withdrawn WHERE (message_id, agent, key) = ($1, $2, $3))
    AND kind = 'step' AND status IN ('done', 'started') ORDER BY position;
