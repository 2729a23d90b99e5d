-- name: messages
SELECT message_id AS id, task_id, key, type, caused_by, payload::json, sender, published_at FROM postbus.messages;

-- name: inbox
SELECT message_id, agent, key, attempts, worker, reply::json, handled_at FROM postbus.inbox ORDER BY position;

-- name: pending
SELECT message_id, status FROM postbus.pending UNION ALL SELECT message_id, 'unrouted' FROM postbus.unrouted;

-- name: dead_letters
SELECT message_id, error FROM postbus.dead_letters;

-- name: withdrawn
SELECT message_id FROM postbus.withdrawn;

-- name: failures
SELECT message_id, crashed, error FROM postbus.failures ORDER BY failed_at;

-- name: states
SELECT agent, key, state::json FROM postbus.agent_states;

-- name: finished_steps
SELECT message_id, name, kind, result::json FROM postbus.steps WHERE status = 'done';

-- name: unknown_outcomes
SELECT message_id FROM postbus.steps WHERE status = 'outcome unknown';

-- name: tasks
SELECT task_id AS id, v.status, t.outcome IS NOT NULL AS has_ended, v.result::json, v.parent_id, v.deadline, v.tokens, v.cost,
    t.halted_by, t.ending
FROM postbus.tasks v JOIN postbus._tasks t USING (task_id);

-- name: usage
SELECT task_id, sum(tokens)::bigint FROM postbus.usage GROUP BY task_id;

-- name: waiting_joins
SELECT task_id FROM postbus.steps
WHERE kind = 'join' AND status = 'waiting' AND message_id IN (SELECT message_id FROM postbus.pending);

-- name: entries (any revision)
SELECT * FROM chaos.entries;

-- name: receipts (any revision)
SELECT message_id FROM chaos.receipts;

-- name: orders (any revision)
SELECT publish FROM chaos.orders;
