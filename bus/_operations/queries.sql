-- name: task_status
SELECT status FROM postbus.tasks WHERE task_id = $1;

-- name: tenant_of_task
SELECT tenant FROM postbus._tasks WHERE task_id = $1;

-- name: tenants_of_tasks
SELECT task_id, tenant FROM postbus._tasks WHERE task_id = ANY ($1);

-- name: lock_tasks
SELECT FROM postbus._tasks WHERE task_id = ANY ($1) ORDER BY task_id FOR NO KEY UPDATE;

-- name: cancel_tasks
-- Those of the tasks $1 that have the status $2, or any if that is null. Returns the ids of those that it stopped.
SELECT array(
    SELECT id FROM unnest($1::text[]) id WHERE CASE
        WHEN $2::text IS NULL OR (SELECT status FROM postbus.tasks WHERE task_id = id) = $2
        THEN postbus._cancel(id) END);

-- name: statuses_of_tasks
SELECT id, (SELECT status FROM postbus.tasks WHERE task_id = id) FROM unnest($1::text[]) id;

-- name: halt_batch
SELECT postbus._halt_batch($1);

-- name: set_pause
-- A resume also lifts a pause for a loop, and for good.
UPDATE postbus._tasks SET paused_by_hand = $2, loop_found = CASE WHEN $2 THEN loop_found END,
    may_loop = may_loop OR NOT $2 AND loop_found IS NOT NULL
WHERE task_id = $1 AND (paused_by_hand <> $2 OR NOT $2 AND loop_found IS NOT NULL)
    AND (outcome IS NULL OR NOT $2 OR postbus._has_outstanding($1))
RETURNING true;

-- name: apply_pause
SELECT postbus._apply_pause($1);

-- name: set_budget
UPDATE postbus._tasks t SET max_messages = coalesce($2, max_messages), max_tokens = coalesce($3, max_tokens),
    max_cost = coalesce($4, max_cost), loop_found = CASE WHEN $2::bigint IS NULL THEN loop_found END,
    spent_messages = CASE WHEN max_messages IS NOT NULL OR $2::bigint IS NULL THEN spent_messages
        ELSE postbus._count_messages(t.task_id) END
WHERE task_id = $1 RETURNING true;

-- name: budget
SELECT max_messages, CASE WHEN max_messages IS NOT NULL THEN spent_messages END AS spent_messages,
    max_tokens, spent_tokens, max_cost, spent_cost, paused_by_hand, over_budget, lacks_price, t.unpriced_model, status,
    forgiven_messages, forgiven_tokens, forgiven_cost, postbus._pausing(ancestors) AS paused_ancestor,
    loop_found, ancestors[1] AS root_id,
    (SELECT r.loop_found FROM postbus._tasks r WHERE r.task_id = t.ancestors[1]) AS loop_of_root,
    postbus._is_paused(t) AND (outcome IS NULL OR postbus._has_outstanding(task_id)) AS is_paused
FROM postbus._tasks t JOIN postbus.tasks USING (task_id) WHERE task_id = $1;

-- name: set_price
SELECT postbus._set_price($1, $2, $3);

-- name: send_signal
-- A caller's connection may take parameters by position, so each comes once, and in order.
SELECT CASE WHEN tenant = '' OR EXISTS (SELECT FROM postbus._tasks t WHERE (t.task_id, t.tenant) = (g.task_id, g.tenant))
    THEN postbus._send_signal(task_id, name, value, id, actor, unset) ELSE 'no task' END AS value
FROM (VALUES ($1, $2, $3, $4, $5, $6, $7)) g (task_id, name, value, id, actor, unset, tenant);

-- name: awaited_signals
SELECT name, schema FROM postbus._open_waits WHERE task_id = $1;

-- name: find_wait
SELECT name, schema FROM postbus._steps s WHERE delivery_id = $1 AND kind = 'signal' AND postbus._wait_id(s) = $2
    AND ($3::text IS NULL OR EXISTS (SELECT FROM postbus._tasks t WHERE t.task_id = s.task_id AND tenant = $3));

-- name: lock_wait
SELECT postbus._lock_wait($1, $2, $3);

-- name: wait_standing
SELECT s.task_id, s.status, t.outcome, d.state, postbus._is_over(t, d.after_end, now) AS is_over,
    s.wake_at <= now AS is_late, g.signal_id IS NOT NULL AS has_answer, coalesce(s.actor, g.actor) AS actor, now
FROM postbus._steps s JOIN postbus._tasks t USING (task_id) LEFT JOIN postbus._deliveries d ON d.id = s.delivery_id,
    postbus._clock() now, postbus._next_signal(s) g
WHERE s.delivery_id = $1 AND s.name = $2;

-- name: store_answer
-- $3 to $6 are the value, the signal's id, the actor and the present.
SELECT postbus._store_signal(task_id, awaits, $3, $4, $5, postbus._wait_id(s), prompt, details, $6)
FROM postbus._steps s WHERE delivery_id = $1 AND name = $2;

-- name: create_token
INSERT INTO postbus._tokens (name, digest, access, created_by, tenant) VALUES ($1, $2, $3, $4, $5)
ON CONFLICT (name) DO NOTHING RETURNING true;

-- name: delete_token
DELETE FROM postbus._tokens WHERE name = $1 RETURNING access, tenant;

-- name: list_tokens
SELECT name, access, tenant, created_at, created_by FROM postbus._tokens ORDER BY name;

-- name: find_token
SELECT name, access, tenant FROM postbus._tokens WHERE digest = $1;

-- name: record_actions
INSERT INTO postbus._task_log (actor, event, task_id, detail, tenant)
SELECT $1, $2, *, CASE WHEN task_id IS NULL THEN $5 ELSE '' END FROM unnest($3::text[], $4::text[]) a (task_id, detail);

-- name: tenants_of_messages
SELECT id, (SELECT nullif(tenant, '') FROM postbus.outbox WHERE message_id = id) AS tenant FROM unnest($1::text[]) id;

-- name: agent
SELECT name, per, CASE WHEN holds_on_dead_letter THEN 'hold' ELSE 'continue' END AS on_dead_letter, concurrency,
    rate_count, extract(epoch FROM rate_period)::float8 AS rate_period,
    tenant_concurrency, tenant_rate_count, extract(epoch FROM tenant_rate_period)::float8 AS tenant_rate_period,
    array(SELECT ROW(type, topic, key) FROM postbus._subscribers WHERE agent = name ORDER BY topic, type, key)
        AS subscriptions
FROM postbus._agents WHERE name = $1;

-- name: subscribe
SELECT postbus._add_subscription($1, $2, $3);

-- name: unsubscribe_instance
-- A null $3 means the subscriptions that name no instance.
DELETE FROM postbus._subscribers WHERE topic = $1 AND agent = $2 AND key IS NOT DISTINCT FROM $3 RETURNING true;

-- name: unsubscribe_type
-- A null $3 means every type.
DELETE FROM postbus._subscribers WHERE topic = $1 AND agent = $2 AND ($3::text IS NULL OR type = $3);

-- name: limit_publishing
-- A duplicate id in someone's open transaction must not keep this connection from others.
SET LOCAL lock_timeout = '1s'; SET LOCAL jit = off;

-- name: relay
SELECT postbus._relay_batch($1, true);

-- name: receipts
-- xmin tells this transaction's rows from those that a rival with the same id stored first.
SELECT message_id, task_id, xmin = pg_current_xact_id()::xid AS is_new,
    EXISTS (SELECT FROM postbus._unrouted u WHERE u.message_id = m.message_id) AS unrouted, tenant
FROM postbus.outbox m WHERE message_id = ANY ($1);

-- name: taken_by_another
SELECT postbus._taken_by_another($1, $2);

-- name: is_old_message
-- Whether the message $1 is stored, and with no origin, as revision 0002 stored all.
SELECT origin IS NULL FROM postbus.outbox WHERE message_id = $1;

-- name: is_old_signal
SELECT unset IS NULL FROM postbus._signals WHERE (task_id, name, signal_id) = ($1, $2, $3);

-- name: agent_types
SELECT types FROM postbus._agents WHERE name = $1;

-- name: record_http_worker
SELECT postbus._record_http_worker($1, $2, $3);

-- name: lease
SELECT * FROM postbus._lease($1, $2, $3, $4, $5, $6, $7);

-- name: leased_claim
-- Read with no lock: none of it changes while the token stands, and the commit checks the token.
SELECT c.* FROM postbus._deliveries d, postbus._claim_row(d) c WHERE d.id = $1 AND d.token = $2;

-- name: write_progress
SELECT postbus._write_progress($1, $2, $3);

-- name: renew_lease
SELECT postbus._renew_lease($1, $2, $3);

-- name: close_lease
SELECT postbus._close_lease($1, $2, $3, $4);
