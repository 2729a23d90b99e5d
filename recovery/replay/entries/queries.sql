-- Unless a comment or the statement says otherwise, $1 is the ids of the deliveries.

-- name: outlines
-- `callee_step` is a step that is unsafe to repeat, begun for an ask by its callee or by one that this asked in turn.
-- `is_lost` says that the ask's request will never be answered. `beneath` is what was under way as a timer ran out.
-- The notes of _engine/renaming.py are left out, as a step that runs again keeps its key.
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
WHERE delivery_id = ANY ($1) AND (kind, subject) IS DISTINCT FROM ('value', 'postbus.name') ORDER BY position;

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

-- name: withdraw_requests
-- $1 is their message ids.
SELECT postbus._withdraw_deliveries(array(SELECT id FROM postbus._deliveries WHERE message_id = ANY ($1) AND wants_reply),
    'a replay dropped the ask that sent it');
