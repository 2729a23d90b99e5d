-- What people are asked, and what they did.

-- The waits for a signal that have none yet, and time left. `is_over` says that the task's end bars an answer.
-- With NOT EXISTS, and not _next_signal, the planner can take one pass over the signals.
CREATE VIEW postbus._open_waits AS
SELECT postbus._wait_id(w) AS wait_id, w.position, w.delivery_id, w.name AS step, w.task_id, w.message_id, w.agent, w.key,
    w.awaits AS name, w.prompt, w.details, w.schema, w.question, w.started_at, w.wake_at,
    postbus._is_over(t, d.after_end, statement_timestamp() + postbus._skipped()) AS is_over, t.tenant
FROM postbus._steps w JOIN postbus._deliveries d ON d.id = w.delivery_id AND d.state <> 'dead'
JOIN postbus._tasks t ON t.task_id = w.task_id
WHERE w.status = 'waiting' AND w.kind = 'signal' AND w.awaits IS NOT NULL
    AND coalesce(w.wake_at, 'infinity') > (SELECT postbus._clock())
    AND NOT EXISTS (
        SELECT FROM postbus._signals g WHERE g.task_id = w.task_id AND g.name = w.awaits AND g.taken_at IS NULL
            AND coalesce(g.wait_id = postbus._wait_id(w), w.question IS NULL));

-- The waits that can be answered now.
CREATE VIEW postbus.waits AS
SELECT wait_id, task_id, agent, key, name, prompt, postbus._jsonb(details) AS details, postbus._jsonb(schema) AS schema,
    started_at AS asked_at, nullif(tenant, '') AS tenant
FROM postbus._open_waits WHERE NOT is_over;

-- The record, with each value as the JSON text that was stored. `place` tells a table's rows apart. With no WHERE in
-- either part, the planner can merge the two indexes by age.
CREATE VIEW postbus._audit AS
SELECT * FROM (
    SELECT at, actor, event AS action, task_id, detail AS details, id AS place, false AS is_signal,
        (SELECT string_agg(replace(key, '_', ' ') || ': ' || postbus._shortened(value), '; ' ORDER BY key)
         FROM jsonb_each_text(postbus._jsonb(detail))) AS summary,
        detail AS searched
    FROM postbus._task_log
    UNION ALL
    SELECT sent_at, actor, CASE WHEN wait_id IS NULL THEN 'signalled' ELSE 'answered' END, task_id,
        '{' || concat_ws(', ', '"prompt": ' || to_json(prompt)::text, '"details": ' || details, '"value": ' || value,
            '"set_aside": ' || to_json(unused)::text, '"name": ' || to_json(name)::text,
            '"wait_id": ' || to_json(wait_id)::text) || '}',
        position, true,
        concat_ws(' ', postbus._shortened(coalesce(prompt, name)), postbus._shortened(details), '->',
            postbus._shortened(value), '(set aside: ' || postbus._shortened(unused) || ')'),
        concat_ws(E'\n', prompt, details, value, unused, name, wait_id)
    FROM (
        SELECT *, CASE
            WHEN taken_at IS NOT NULL OR wait_id IS NULL THEN set_aside
            WHEN NOT EXISTS (
                SELECT FROM postbus._steps s JOIN postbus._deliveries d ON d.id = s.delivery_id
                WHERE s.delivery_id = split_part(g.wait_id, '-', 1)::bigint AND postbus._wait_id(s) = g.wait_id
                    AND s.status = 'waiting')
            THEN 'Its wait ended without it.' END AS unused
        FROM postbus._signals g
    ) signals
) records WHERE NOT is_signal OR actor IS NOT NULL;

-- Every answer, signal, repair and change of control. A record with no task may be about several tenants, and has none.
CREATE VIEW postbus.audit AS
SELECT at, actor, action, task_id, postbus._jsonb(details) AS details,
    CASE WHEN task_id IS NULL THEN (SELECT nullif(tenant, '') FROM postbus._task_log WHERE id = a.place)
        ELSE (SELECT nullif(tenant, '') FROM postbus._tasks t WHERE t.task_id = a.task_id) END AS tenant
FROM postbus._audit a;

-- The latest answer to an earlier form of this question, if the handler never read it. Whoever is asked should know.
CREATE FUNCTION postbus._earlier_answer(p_delivery_id bigint, p_step text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('%s answered %s to: %s', coalesce(g.actor, 'Someone'), postbus._shortened(g.value),
        concat_ws(' ', postbus._shortened(old.prompt), postbus._shortened(old.details)))
    FROM postbus._steps s JOIN postbus._steps old USING (delivery_id, kind, subject)
    JOIN postbus._signals g ON g.wait_id = postbus._wait_id(old) AND g.taken_at IS NULL
    WHERE s.delivery_id = p_delivery_id AND s.name = p_step AND s.kind = 'signal' AND old.status = 'abandoned'
    ORDER BY g.position DESC LIMIT 1
$$;
