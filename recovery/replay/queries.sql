-- name: now
SELECT postbus._clock();

-- Selection.

-- name: first_unknown_task
-- $2 is a tenant or null, here and for task_of_message.
SELECT id FROM unnest($1::text[]) id
WHERE NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = id AND tenant = coalesce($2, tenant)) LIMIT 1;

-- name: with_descendants
SELECT array(SELECT s.task_id FROM unnest($1::text[]) id, postbus._subtree(id) s);

-- name: task_of_message
-- A dead letter may outlive its message.
SELECT task_id FROM postbus.outbox WHERE message_id = $1 AND tenant = coalesce($2, tenant)
UNION ALL
SELECT task_id FROM postbus._deliveries WHERE message_id = $1 AND state = 'dead' AND tenant = coalesce($2, tenant) LIMIT 1;

-- name: plan_for_each_call
-- The planner then drops the filters of find_deliveries that are null, and picks an index for the rest.
SET LOCAL plan_cache_mode = force_custom_plan;

-- name: find_deliveries
-- Dead letters or, with $1, unfinished deliveries that are not running. The rest are the fields of a Selection.
-- Each bound on the time of the last failure comes as an instant or as an age.
SELECT id, message_id, task_id, agent, key, type, after_end, stopping, nullif(tenant, '') AS tenant, l.ref, l.error
FROM postbus._deliveries d, postbus._listed(d.id) l
WHERE CASE WHEN $1 THEN state NOT IN ('dead', 'running') ELSE state = 'dead' END
    AND ($2::text[] IS NULL OR task_id = ANY ($2)) AND ($3::text IS NULL OR message_id = $3)
    AND ($4::bigint[] IS NULL OR id = ANY ($4)) AND ($5::text IS NULL OR agent = $5) AND ($6::text IS NULL OR key = $6)
    AND ($7::text IS NULL OR (
        SELECT strpos(error, $7) > 0 OR $7 ^@ (d.agent || ': ') AND (d.agent || ': ' || error) ^@ $7
        FROM postbus._last_failure(d.id)))
    AND ($8::timestamptz IS NULL AND $9::interval IS NULL
        OR (SELECT failed_at FROM postbus._last_failure(d.id)) >= coalesce($8, (SELECT postbus._clock() - $9)))
    AND ($10::timestamptz IS NULL AND $11::interval IS NULL
        OR (SELECT failed_at FROM postbus._last_failure(d.id)) <= coalesce($10, (SELECT postbus._clock() - $11)))
    AND (NOT $12 OR after_end OR stopping OR NOT EXISTS (
        SELECT FROM postbus._tasks t WHERE t.task_id = d.task_id AND t.halt IN ('cancelled', 'timed_out')))
    AND ($13::text IS NULL OR tenant = $13)
ORDER BY id;

-- name: lock_deliveries
-- Locks those of the ids $2 that are still in the state that $1 means to find_deliveries.
SELECT id FROM postbus._deliveries
WHERE id = ANY ($2) AND CASE WHEN $1 THEN state NOT IN ('dead', 'running') ELSE state = 'dead' END
ORDER BY id FOR UPDATE;

-- Replay. Unless a comment or the statement says otherwise, $1 is the ids of the deliveries.

-- name: addresses
-- The key under which each delivery runs again, as its agent may have gained or changed its state. A key that a
-- subscription chose stays. `handled` says that the instance has the message already.
SELECT d.id, d.message_id, d.task_id, d.agent, k.key, d.type, a.per IS NOT NULL AS has_state,
    EXISTS (SELECT FROM postbus.inbox i WHERE (i.message_id, i.agent, i.key) = (d.message_id, d.agent, k.key))
    OR k.key <> d.key AND (d.message_id, d.agent, k.key) IN (
        SELECT message_id, agent, key FROM postbus._withdrawn
        UNION ALL SELECT message_id, agent, key FROM postbus._deliveries) AS handled
FROM postbus._deliveries d LEFT JOIN postbus._agents a ON a.name = d.agent
LEFT JOIN postbus.outbox m USING (message_id),
LATERAL (SELECT CASE
    WHEN d.held OR a.per IS NULL OR (d.key = m.key OR d.key = d.task_id) IS NOT TRUE
        OR EXISTS (SELECT FROM postbus._subscribers s WHERE s.agent = d.agent AND s.key = d.key) THEN d.key
    ELSE coalesce(postbus._instance(a.per, NULL, m.key, d.task_id), d.key) END AS key) k
WHERE d.id = ANY ($1) ORDER BY d.id;

-- name: make_ready
-- $4 is the present. A ready row needs no mailbox lock: a claimer parks it if it is not at the head.
WITH readied AS (
    UPDATE postbus._deliveries d SET state = 'ready', attempts = 0, crashes = 0, key = r.key,
        due_at = greatest(d.due_at, $4), run_at = greatest(d.due_at, $4), held = d.held AND r.has_state,
        mailbox = CASE WHEN r.has_state THEN postbus._mailbox(d.agent, d.tenant, r.key) END
    FROM unnest($1::bigint[], $2::text[], $3::boolean[]) r (id, key, has_state) WHERE d.id = r.id
    RETURNING d.id, d.key
)
UPDATE postbus._steps s SET key = r.key FROM readied r WHERE s.delivery_id = r.id AND s.key <> r.key;

-- name: notify_workers
SELECT postbus._notify_unclaimed($1);

-- name: is_over_for_handlers
-- Whether the dead letter of the message $1, the agent $2 and the key $3 is in a task that has ended, and is no undo,
-- event or clean-up.
SELECT t.outcome IS NOT NULL AND NOT (t.halt IS NOT NULL AND (d.after_end OR d.stopping))
FROM postbus._deliveries d JOIN postbus._tasks t USING (task_id)
WHERE d.message_id = $1 AND d.agent = $2 AND d.key = $3 AND d.state = 'dead';

-- name: lock_mailboxes
SELECT postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY ($1)));

-- name: lock_keyed_mailboxes
-- Up to $4 per-key mailboxes of the dead letters and of what the time-outs of the tasks $2 withdrew, and with them
-- the mailboxes of the deliveries $3.
SELECT postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY ($3)) || array(
    SELECT DISTINCT postbus._mailbox(agent, '', key) FROM (
        SELECT agent, key FROM postbus._deliveries WHERE id = ANY ($1) AND NOT held
        UNION ALL SELECT agent, key FROM postbus._withdrawn WHERE task_id = ANY ($2) AND reason = 'timed_out'
    ) d WHERE agent IN (SELECT name FROM postbus._agents WHERE per = 'key') LIMIT $4));

-- name: overtaken
-- Those of the dead letters, and of what the time-outs of the tasks $2 withdrew, whose per-key mailbox has handled a
-- newer message, or will before it comes to a replay. Newer is later in the queue's order: see _mailbox_head. The
-- bus's own events only tell of what happened, and do not count.
WITH letters AS (
    SELECT d.*, m.due_at, coalesce(m.due_at, d.queued_at) AS since FROM (
        SELECT id, agent, key, task_id, place, queued_at FROM postbus._deliveries WHERE id = ANY ($1) AND NOT held
        UNION ALL
        SELECT delivery_id, agent, w.key, w.task_id, position, published_at
        FROM postbus._withdrawn w JOIN postbus.outbox USING (message_id)
        WHERE w.task_id = ANY ($2) AND reason = 'timed_out'
    ) d LEFT JOIN LATERAL (SELECT due_at FROM postbus.outbox WHERE position = d.place LIMIT 1) m ON true
    WHERE d.agent IN (SELECT name FROM postbus._agents WHERE per = 'key')
), queues AS MATERIALIZED (
    -- The end of each queue, as far as it is due. Paused rows have no index by mailbox.
    SELECT o.agent, o.key, max(o.place) FILTER (WHERE m.due_at IS NULL) AS place, max(m.due_at) AS delayed_at,
        max(coalesce(m.due_at, o.queued_at)) AS joined_at
    FROM (
        SELECT o.* FROM (SELECT DISTINCT agent, key FROM letters) d, LATERAL (
            SELECT * FROM postbus._deliveries WHERE agent = d.agent AND key = d.key AND held
            UNION ALL SELECT * FROM postbus._deliveries
            WHERE agent = d.agent AND key = d.key AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
            OFFSET 0) o
        UNION ALL SELECT * FROM postbus._deliveries
        WHERE task_id = ANY (array(SELECT DISTINCT task_id FROM letters)) AND state = 'paused'
    ) o JOIN postbus.outbox m USING (message_id)
    WHERE m.sender IS DISTINCT FROM 'postbus' AND (o.held OR coalesce(o.due_at, '-infinity') <= (SELECT postbus._clock()))
    GROUP BY o.agent, o.key
)
SELECT array(SELECT id FROM letters d LEFT JOIN queues q USING (agent, key) WHERE CASE
    WHEN d.due_at IS NULL THEN q.place > d.place OR q.delayed_at > d.since ELSE q.joined_at > d.since
END OR (
    -- Goes back through the inbox, until a newer message or the time before this one came.
    SELECT i.handled_at >= d.since FROM postbus.inbox i
    WHERE i.agent = d.agent AND i.key = d.key AND i.ordinal IS NOT NULL AND (i.handled_at < d.since OR coalesce((
        SELECT m.sender IS DISTINCT FROM 'postbus' AND CASE
            -- A corrected payload has a later position than the place that its delivery had.
            WHEN (SELECT delivery_id FROM postbus._withdrawn w
                WHERE (w.message_id, w.agent, w.key) = (m.caused_by, i.agent, i.key)) = i.delivery_id
                THEN i.delivery_id > d.id
            WHEN m.due_at IS NULL AND d.due_at IS NULL THEN m.position > d.place
            ELSE (coalesce(m.due_at, m.published_at), m.position) > (d.since, d.place) END
        FROM postbus.outbox m WHERE m.message_id = i.message_id), i.delivery_id > d.id))
    ORDER BY i.position DESC LIMIT 1
) OR (
    -- The messages that last changed the state are pruned.
    SELECT s.updated_at > d.since AND s.ordinal > coalesce((
        SELECT ordinal FROM postbus.inbox WHERE agent = d.agent AND key = d.key AND ordinal IS NOT NULL
        ORDER BY position DESC LIMIT 1), 0)
    FROM postbus._states s WHERE s.agent = d.agent AND s.key = d.key
));

-- name: older_than_imports
-- As overtaken, for those whose instance's state was imported after they came. A held mailbox does not stop an import.
SELECT array(SELECT d.id FROM (
    SELECT id, agent, key, place, queued_at FROM postbus._deliveries WHERE id = ANY ($1)
    UNION ALL
    SELECT delivery_id, agent, w.key, position, published_at
    FROM postbus._withdrawn w JOIN postbus.outbox USING (message_id) WHERE w.task_id = ANY ($2) AND reason = 'timed_out'
) d JOIN postbus._states s USING (agent, key)
WHERE s.imported_at IS NOT NULL
    AND s.imported_at > coalesce((SELECT due_at FROM postbus.outbox WHERE position = d.place LIMIT 1), d.queued_at));

-- name: withdrawn_by_time_outs
-- What reopening the tasks $1 would bring back, with the columns of find_deliveries. That includes the deliveries that
-- have yet to clean up.
SELECT w.*, l.ref, l.error FROM (
    SELECT w.delivery_id AS id, message_id, w.task_id, w.agent, w.key, m.type, m.after_end, false AS stopping,
        nullif(m.tenant, '') AS tenant
    FROM postbus._withdrawn w JOIN postbus.outbox m USING (message_id) WHERE w.task_id = ANY ($1) AND w.reason = 'timed_out'
    UNION ALL
    SELECT id, message_id, task_id, agent, key, type, after_end, stopping, nullif(tenant, '') FROM postbus._deliveries
    WHERE task_id = ANY ($1) AND stopping AND state <> 'dead'
) w, postbus._listed(w.id) l ORDER BY w.id;

-- name: lock_tasks
SELECT FROM postbus._tasks WHERE task_id = ANY ($1) ORDER BY task_id FOR UPDATE;

-- name: withdraw
SELECT postbus._withdraw_deliveries($1, $2);

-- name: copy_message
-- Stores message $1 again as $2, with the payload $3 and the recipient $4. Unlike a publish, the copy is neither
-- routed nor counted against a budget: it takes over deliveries that exist.
INSERT INTO postbus.outbox (
    message_id, payload, recipient, caused_by, published_at,
    task_id, topic, key, type, sender, sender_key, depth, priority, wants_reply, after_end, trace, unchecked)
SELECT $2, $3, $4, message_id, postbus._clock(),
    task_id, topic, key, type, sender, sender_key, depth, priority, wants_reply, after_end, trace, unchecked
FROM postbus.outbox WHERE message_id = $1 RETURNING wants_reply, task_id;

-- name: repoint_deliveries
WITH replaced AS (
    INSERT INTO postbus._withdrawn (delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason)
    SELECT id, postbus._clock(), attempts, message_id, agent, key, task_id, 'replaced by ' || $2
    FROM postbus._deliveries WHERE id = ANY ($1)
)
UPDATE postbus._deliveries SET message_id = $2 WHERE id = ANY ($1);

-- name: repoint_asks
UPDATE postbus._steps SET awaits = $2 WHERE kind = 'ask' AND awaits = $1 AND ($3::text IS NULL OR task_id = $3);

-- name: outlines
-- `callee_step` is a step that is unsafe to repeat, begun for an ask by its callee or by one that this asked in turn.
-- `is_lost` says that the ask's request will never be answered. `beneath` is what was under way as a timer ran out.
-- `starts_child` holds for a flush whose marks have the address of a child's first message: $2 lists those.
WITH RECURSIVE begun (ask, request, agent, name, once) AS (
    SELECT position, awaits, agent, name, false FROM postbus._steps WHERE delivery_id = ANY ($1) AND kind = 'ask'
    UNION
    SELECT b.ask, s.awaits, s.agent, s.name, s.once FROM begun b, LATERAL (
        SELECT delivery_id FROM postbus.inbox WHERE message_id = b.request
        UNION ALL SELECT id FROM postbus._deliveries WHERE message_id = b.request AND wants_reply
        UNION ALL SELECT delivery_id FROM postbus._withdrawn WHERE message_id = b.request
    ) callee JOIN postbus._steps s USING (delivery_id) WHERE s.once OR s.kind = 'ask'
)
SELECT delivery_id, position, s.agent, s.name, kind, status, s.once, seen, follows, within, started_at, finished_at,
    s.task_id, site, excused, version IS NULL AS is_old, postbus._is_shown(s) AS is_shown, CASE kind WHEN 'ask' THEN awaits END AS request,
    b.agent AS callee, b.name AS callee_step,
    CASE WHEN (kind, subject) = ('value', 'timer') THEN array(SELECT json_array_elements_text(result::json)) END AS beneath,
    postbus._is_unanswered(s) AND (
        SELECT true FROM postbus._withdrawn WHERE message_id = s.awaits AND reason <> 'timed_out' LIMIT 1) AS is_lost,
    kind = 'flush' AND EXISTS (SELECT FROM unnest(string_to_array(digest, ' ')) mark
        WHERE split_part(mark, ':', 1) IN (SELECT unnest($2::text[]))) AS starts_child
FROM postbus._steps s
LEFT JOIN (SELECT DISTINCT ON (ask) * FROM begun WHERE once ORDER BY ask, agent, name) b ON b.ask = s.position
WHERE delivery_id = ANY ($1) ORDER BY position;

-- name: child_starts
-- The first messages of the children of the tasks in which these deliveries have flushed.
SELECT m.type, m.topic, m.recipient, m.task_id
FROM postbus._tasks c JOIN postbus.outbox m ON m.message_id = 'postbus.start:' || c.task_id
WHERE c.parent_id = ANY (array(SELECT DISTINCT task_id FROM postbus._steps WHERE delivery_id = ANY ($1) AND kind = 'flush'));

-- name: set_undos_aside
-- Those of the finished steps at the positions $2, which are to be dropped. They stay due: see _store_undos.
UPDATE postbus._undos u SET dropped_step = json_build_object('result', s.result, 'once', s.once, 'message_id', s.message_id)
FROM postbus._steps s
WHERE u.delivery_id = ANY ($1) AND u.dropped_step IS NULL AND (s.delivery_id, s.name) = (u.delivery_id, u.name)
    AND s.status = 'done' AND s.position IN (SELECT unnest($2::bigint[]));

-- name: drop_entries
-- $2 is their positions. An earlier attempt that was settled as not done must not show in the place of one.
WITH gone AS (
    DELETE FROM postbus._steps WHERE delivery_id = ANY ($1) AND position IN (SELECT unnest($2::bigint[]))
    RETURNING delivery_id, name
)
DELETE FROM postbus._steps_not_done WHERE delivery_id = ANY ($1) AND (delivery_id, name) IN (SELECT * FROM gone);

-- name: unplace_steps
-- $2 is their positions. Each run gives an entry of revision 0002 a place, so that is excused instead.
UPDATE postbus._steps SET follows = NULL, fork = NULL, seen = NULL, excused = excused OR version IS NULL
WHERE delivery_id = ANY ($1) AND position IN (SELECT unnest($2::bigint[]));

-- name: mark_entries
-- The entries at the positions $2 get the version $3, so a run takes them for those of earlier code: it may pass them
-- other arguments, but stops rather than repeat them under another name.
UPDATE postbus._steps SET seen = NULL, excused = version IS NULL, version = CASE WHEN version IS NOT NULL THEN $3 END
WHERE delivery_id = ANY ($1) AND position IN (SELECT unnest($2::bigint[]));

-- name: excuse_entries
UPDATE postbus._steps SET excused = true WHERE delivery_id = ANY ($1) AND NOT excused;

-- name: excuse_answers
-- An answer counts for another question only where the operator knows of the change: the payload was corrected ($2), or
-- they picked the error by the words $3, and it names the question. A changed one with no answer is asked afresh.
UPDATE postbus._steps s SET digest = NULL
WHERE delivery_id = ANY ($1) AND kind = 'signal' AND digest IS NOT NULL
    AND (status IN ('done', 'timed_out') OR (postbus._next_signal(s)).signal_id IS NOT NULL)
    AND (delivery_id = ANY ($2) OR EXISTS (
        SELECT FROM postbus._last_failure(s.delivery_id) f WHERE strpos(f.error, $3 || ' in "' || s.name || '"') > 0));

-- name: set_aside_queued_signals
-- Those that the dropped questions at the positions $2 would take when asked again.
WITH old AS (
    UPDATE postbus._signals g SET taken_at = postbus._clock(), set_aside = 'It was sent before a correction.'
    FROM postbus._steps s WHERE s.delivery_id = ANY ($1) AND s.position IN (SELECT unnest($2::bigint[]))
        AND s.prompt IS NOT NULL AND (g.task_id, g.name) = (s.task_id, s.awaits) AND g.taken_at IS NULL
    RETURNING 1)
SELECT count(*) FROM old;

-- name: mark_unsafe_steps
-- As mark_entries, for steps that keep their order.
UPDATE postbus._steps SET excused = false, version = $2 WHERE delivery_id = ANY ($1) AND once AND version IS NOT NULL;

-- name: excuse_runs
-- A framework's run outlives its dropped steps, and may now be given another prompt.
UPDATE postbus._steps SET excused = true WHERE delivery_id = ANY ($1) AND kind = 'run';

-- name: drop_rests
-- A step counts its attempts by the rests between them.
DELETE FROM postbus._steps WHERE delivery_id = ANY ($1) AND kind = 'sleep' AND subject = 'retry';

-- name: withdraw_requests
-- $1 is their message ids.
SELECT postbus._withdraw_deliveries(array(SELECT id FROM postbus._deliveries WHERE message_id = ANY ($1) AND wants_reply),
    'a replay dropped the ask that sent it');

-- name: unanswered_waits
SELECT array(SELECT position FROM postbus._steps s WHERE delivery_id = ANY ($1) AND postbus._is_unanswered(s));

-- name: drop_withdrawn_asks
-- Of the asks at the positions $2. The request of such an ask will never be answered.
DELETE FROM postbus._steps s WHERE delivery_id = ANY ($1) AND position IN (SELECT unnest($2::bigint[]))
    AND EXISTS (SELECT FROM postbus._withdrawn w WHERE w.message_id = s.awaits)
RETURNING delivery_id, position, name;

-- name: renew_waits
-- The asks and joins at the positions $2 wait again, with their whole time-outs from the present, $3. One that had
-- ended is abandoned until the handler reaches it, and keeps `seen`: Record.may_stand_in then lets mended code ask
-- otherwise. A join is opened afresh.
WITH renewed AS (
    UPDATE postbus._steps SET status = CASE WHEN status IN ('failed', 'done') THEN 'abandoned' ELSE status END,
        result = NULL, error = NULL, finished_at = NULL, started_at = $3, wake_at = $3::timestamptz + (wake_at - started_at)
    WHERE delivery_id = ANY ($1) AND position IN (SELECT unnest($2::bigint[])) RETURNING delivery_id, name
)
DELETE FROM postbus._joins WHERE delivery_id = ANY ($1) AND (delivery_id, name) IN (SELECT * FROM renewed);

-- name: reused_steps
SELECT delivery_id, position, name FROM postbus._steps s
WHERE delivery_id = ANY ($1) AND status IN ('done', 'failed', 'timed_out') AND postbus._is_shown(s);

-- What still stands in the way of a replay.

-- name: in_timed_out_tasks
-- The task of each such delivery.
SELECT array(SELECT task_id FROM postbus._deliveries JOIN postbus._tasks USING (task_id)
    WHERE id = ANY ($1) AND halt = 'timed_out' AND NOT (after_end OR stopping) ORDER BY id);

-- name: task_statuses
SELECT task_id, status FROM postbus.tasks WHERE task_id = ANY ($1) ORDER BY task_id;

-- name: steps_of_unknown_outcome
SELECT d.task_id, d.message_id, s.name, d.agent, d.key FROM postbus._deliveries d, postbus._unsettled_steps(d.id) s
WHERE d.id = ANY ($1) ORDER BY s.position;

-- name: stored_failures
SELECT d.id, d.message_id, d.agent, f.* FROM postbus._deliveries d, postbus._stored_failure(d.id) f
WHERE d.id = ANY ($1) ORDER BY d.id;

-- name: divergences
SELECT d.id, d.message_id, d.agent, f.error FROM postbus._deliveries d, postbus._last_failure(d.id) f
WHERE d.id = ANY ($1) AND starts_with(f.error, 'Diverged: ') ORDER BY d.id;

-- name: answered_questions
SELECT agent, postbus._shortened(coalesce(prompt, awaits)) FROM postbus._steps
WHERE delivery_id = ANY ($1) AND kind = 'signal' AND status = 'done' ORDER BY position;

-- name: dead_callees
SELECT callee.id, s.agent, callee.agent, callee.message_id, callee.task_id
FROM postbus._steps s JOIN postbus._deliveries callee ON callee.message_id = s.awaits AND callee.state = 'dead'
WHERE s.delivery_id = ANY ($1) AND s.kind = 'ask' AND s.status IN ('waiting', 'abandoned') AND s.raised IS NULL
ORDER BY s.position;

-- name: dead_callers
SELECT DISTINCT caller.agent, caller.message_id
FROM postbus._deliveries caller JOIN postbus._steps s ON s.delivery_id = caller.id
WHERE caller.state = 'dead' AND s.kind = 'ask' AND NOT (s.status = 'failed' AND postbus._went_on_after(s))
    AND s.awaits IN (SELECT message_id FROM postbus._deliveries WHERE id = ANY ($1) AND wants_reply);

-- name: dead_joiners
-- The dead letters that ended over a wait for the tasks of these deliveries. $2 is their tenant, or null for any.
SELECT DISTINCT p.agent, p.task_id FROM postbus._deliveries p JOIN postbus._steps s ON s.delivery_id = p.id
JOIN postbus._joins j USING (delivery_id, name)
WHERE p.state = 'dead' AND p.tenant = coalesce($2, p.tenant) AND postbus._is_unanswered(s)
    AND j.task_ids && array(SELECT DISTINCT task_id FROM postbus._deliveries WHERE id = ANY ($1));

-- name: paused_tasks
SELECT task_id FROM postbus._tasks t
WHERE task_id IN (SELECT task_id FROM postbus._deliveries WHERE id = ANY ($1)) AND postbus._is_paused(t);

-- name: agents_without_worker
SELECT DISTINCT agent FROM (SELECT DISTINCT agent, type FROM postbus._deliveries WHERE id = ANY ($1)) d
WHERE NOT EXISTS (SELECT FROM postbus._live_workers w WHERE w.handles -> d.agent ? d.type);

-- Discard and settle.

-- name: describe_messages
SELECT task_id, type, postbus._shortened(payload) FROM postbus.outbox WHERE message_id = ANY ($1) ORDER BY position;

-- name: with_stored_steps
-- The agents of those of the deliveries $1 that have any, each with its task if a cancel could still stop that.
SELECT DISTINCT s.agent, (SELECT task_id FROM postbus._tasks t WHERE t.task_id = s.task_id AND halt IS NULL)
FROM postbus._steps s WHERE delivery_id = ANY ($1) AND kind IN ('step', 'ask') ORDER BY 1, 2;

-- name: steps_to_settle
-- After a corrected payload, the step knows the old message and its delivery the new one. $1 may be either.
SELECT d.*, s.* FROM (
    SELECT id, message_id, task_id, agent, key, NULL AS withdrawn FROM postbus._deliveries
    UNION ALL
    SELECT delivery_id, message_id, task_id, agent, key, reason FROM postbus._withdrawn
    WHERE NOT starts_with(reason, 'replaced by ')
) d, LATERAL (SELECT * FROM postbus._steps_to_settle(d.id) OFFSET 0) s
WHERE (d.message_id = $1 OR d.id = ANY (array(SELECT delivery_id FROM postbus._withdrawn WHERE message_id = $1)))
    AND d.agent = coalesce($2, d.agent) AND d.key = coalesce($3, d.key)
ORDER BY s.place;

-- name: started_steps_of_delivery
SELECT name, ref FROM postbus._steps_to_settle($1)
WHERE name IN (SELECT name FROM postbus._steps WHERE delivery_id = $1 AND status = 'started' AND raised IS NULL)
ORDER BY place;

-- name: lock_delivery
SELECT state, worker FROM postbus._deliveries WHERE id = $1 FOR UPDATE;

-- name: forget_stored_error
-- If the handler met an error in place of the step $2 and went on, the steps around it that failed with it go. What
-- the handler began since stays, but loses its place: with the step settled, the handler takes another path.
WITH RECURSIVE failed AS (
    SELECT name, within, position, CASE WHEN raised IS NOT NULL THEN seen END AS seen FROM postbus._steps
    WHERE delivery_id = $1 AND name = $2 AND status = 'started'
    UNION
    SELECT s.name, s.within, s.position, s.seen FROM postbus._steps s JOIN failed f ON s.name = f.within
    WHERE s.delivery_id = $1 AND s.status = 'failed'
), gone AS (
    DELETE FROM postbus._steps WHERE delivery_id = $1 AND name <> $2 AND name IN (SELECT name FROM failed)
)
UPDATE postbus._steps s SET follows = NULL, fork = NULL
FROM (SELECT seen, position FROM failed WHERE seen IS NOT NULL ORDER BY seen LIMIT 1) error
WHERE s.delivery_id = $1 AND s.name NOT IN (SELECT name FROM failed)
    AND coalesce(s.seen > error.seen, s.position > error.position);

-- name: store_result
-- $4 is who gave it. A corrected result keeps its place in the order.
UPDATE postbus._steps SET status = 'done', result = $3, actor = $4, raised = NULL, error = NULL,
    finished_at = CASE status WHEN 'done' THEN finished_at ELSE postbus._clock() END,
    seen = CASE status WHEN 'done' THEN seen
        ELSE (SELECT coalesce(max(seen), 0) + 1 FROM postbus._steps WHERE delivery_id = $1) END
WHERE delivery_id = $1 AND name = $2;

-- name: forget_not_done
DELETE FROM postbus._steps_not_done WHERE delivery_id = $1 AND name = $2;

-- name: mark_not_done
-- $3 is who said so.
UPDATE postbus._steps SET status = 'not done', actor = $3, finished_at = postbus._clock(), raised = NULL, error = NULL
WHERE delivery_id = $1 AND name = $2;

-- name: set_step_aside
WITH gone AS (DELETE FROM postbus._steps WHERE delivery_id = $1 AND name = $2 RETURNING *)
INSERT INTO postbus._steps_not_done SELECT * FROM gone;

-- name: bring_step_back
WITH back AS (DELETE FROM postbus._steps_not_done WHERE delivery_id = $1 AND name = $2 RETURNING *)
INSERT INTO postbus._steps OVERRIDING SYSTEM VALUE SELECT * FROM back;

-- name: unplace_if_displaced
-- While the step $2 was set aside, a run may have put another entry in its place.
UPDATE postbus._steps s SET follows = NULL, fork = NULL WHERE delivery_id = $1 AND name = $2 AND EXISTS (
    SELECT FROM postbus._steps o
    WHERE o.delivery_id = $1 AND o.name <> $2 AND o.fork = s.fork AND o.follows IS NOT DISTINCT FROM s.follows);

-- name: wake_delivery
-- A suspended handler may have lost the wait that would have woken it.
UPDATE postbus._deliveries SET run_at = least(run_at, postbus._clock()) WHERE id = $1 AND state <> 'dead';
