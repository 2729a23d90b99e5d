-- name: newest_dead_letters
SELECT d.id, d.message_id, d.task_id, d.agent, d.key, d.type, d.held, nullif(d.tenant, '') AS tenant, f.failed_at, l.ref, l.error,
    sha256(convert_to(f.error, 'UTF8'))::text AS error_digest
FROM (
    SELECT id, message_id, task_id, agent, key, type, held, tenant FROM postbus._deliveries
    WHERE state = 'dead' AND ($2::text IS NULL OR tenant = $2) ORDER BY id DESC LIMIT $1
) d, postbus._last_failure(d.id) f, postbus._listed(d.id) l
ORDER BY f.failed_at DESC, d.id DESC;

-- name: steps_to_settle
SELECT id, array_agg(ROW(s.name, s.status) ORDER BY s.place)
FROM unnest($1::bigint[]) id, postbus._steps_to_settle(id) s GROUP BY id;

-- name: dead_letters_of_task
-- In the order of explain's findings.
SELECT d.id, d.message_id, d.agent, d.key, l.ref FROM postbus._deliveries d, postbus._listed(d.id) l
WHERE d.task_id = $1 AND d.state = 'dead' ORDER BY l.error ^@ 'Diverged: ' DESC, l.error ^@ 'AskFailed', d.id;

-- name: message_start
SELECT type, left(payload, $2) AS payload, length(left(payload, $2 + 1)) > $2 AS is_payload_cut
FROM postbus.outbox WHERE message_id = $1;

-- name: count_dead_letters
SELECT count(*) FROM postbus._deliveries WHERE state = 'dead' AND ($1::text IS NULL OR tenant = $1);
