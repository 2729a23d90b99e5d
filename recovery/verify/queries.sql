-- name: counts_by_agent
SELECT agent, count, coalesce('*' = ANY (types), false) AS takes_any_type
FROM (SELECT agent, count(*) FROM postbus._deliveries GROUP BY agent) d LEFT JOIN postbus._agents ON name = agent
ORDER BY agent;

-- name: last_delivery
SELECT coalesce(max(id), 0) FROM postbus._deliveries;

-- name: unfinished_deliveries
-- The next $4 deliveries of the agents $1 with ids above $2 and up to $3, each as a worker would load it. One
-- statement, so that a state and its entries agree.
SELECT d.id, d.message_id, d.task_id, d.agent, d.tenant, d.key, d.type, d.attempts, d.runs, d.priority,
    d.wants_reply, d.after_end, d.stopping, d.state = 'dead' AS is_dead, m.topic, m.key AS message_key, m.sender,
    m.depth, m.payload, m.untyped, (SELECT per FROM postbus._agents WHERE name = d.agent),
    (SELECT state FROM postbus._states WHERE agent = d.agent AND tenant = d.tenant AND key = d.key),
    (SELECT error FROM postbus._last_failure(d.id) WHERE d.runs > 0) AS last_error,
    array(SELECT e FROM postbus._entries e WHERE e.delivery_id = d.id ORDER BY e.position) AS entries,
    postbus._clock() AS now
FROM (SELECT * FROM postbus._deliveries WHERE id > $2 AND id <= $3 AND agent = ANY ($1) ORDER BY id LIMIT $4) d
LEFT JOIN LATERAL (SELECT * FROM postbus.outbox WHERE message_id = d.message_id OFFSET 0) m ON true
ORDER BY d.id;
