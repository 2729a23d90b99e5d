-- How trees and undo messages stand, for those who read: explain, show, the lists and prune.

-- Each step's undo message. They go out from the highest position down.
CREATE VIEW postbus.undos AS
SELECT u.task_id, u.id AS position, u.name AS step, u.message ->> 'type' AS type,
    postbus._jsonb(u.message ->> 'payload') AS payload, m.message_ids[cardinality(m.message_ids)] AS message_id,
    CASE WHEN u.published_at IS NULL THEN (
        SELECT CASE WHEN halt IS NOT NULL AND postbus._would_undo(t, u) THEN 'due' ELSE 'stored' END
        FROM postbus._tasks t WHERE t.task_id = u.task_id)
    ELSE coalesce(
        (SELECT min(CASE state WHEN 'dead' THEN 'dead' ELSE 'published' END) FROM postbus._deliveries d
         WHERE d.task_id = u.task_id AND d.message_id || '' = ANY (m.message_ids)),
        (SELECT 'unrouted' FROM postbus._unrouted WHERE message_id = m.message_ids[1]),
        (SELECT 'done' FROM postbus.inbox WHERE message_id = ANY (m.message_ids) LIMIT 1),
        'discarded') END AS status,
    u.published_at, (SELECT nullif(tenant, '') FROM postbus._tasks t WHERE t.task_id = u.task_id) AS tenant
FROM postbus._undos u, LATERAL (
    -- A corrected payload gives the message a new id.
    WITH RECURSIVE versions (message_id) AS (
        SELECT ('postbus.undo:' || u.id) COLLATE "C" WHERE u.published_at IS NOT NULL
        UNION ALL
        SELECT unnest(array(SELECT substr(reason, length('replaced by ') + 1) COLLATE "C" FROM postbus._withdrawn w
            WHERE w.message_id = versions.message_id AND starts_with(reason, 'replaced by ')))
        FROM versions
    )
    SELECT array(SELECT message_id FROM versions) AS message_ids
) m;

-- The topmost ancestor whose halt or failure keeps the task ended, or null.
CREATE FUNCTION postbus._ending_ancestor(p_ancestors text[]) RETURNS text LANGUAGE plpgsql STABLE STRICT
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT task_id FROM postbus._tasks
        WHERE task_id = ANY (p_ancestors) AND (halt IS NOT NULL OR outcome = 'failed')
        ORDER BY array_position(p_ancestors, task_id) LIMIT 1);
END $$;

-- Whether the end of a task has set an undo going or made one due, in it or in a descendant.
CREATE FUNCTION postbus._is_undone(t postbus._tasks) RETURNS boolean LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    -- A descendant with no outcome is one that the halt has yet to reach. A sweeper that comes late may time one out
    -- by its own deadline, although this task's came first.
    RETURN t.halted_by IS NOT NULL AND EXISTS (SELECT FROM postbus._subtree(t.task_id) s WHERE (
        SELECT true FROM postbus._tasks c, postbus._undos u
        WHERE c.task_id = s.task_id AND u.task_id = s.task_id
            AND (c.outcome IS NULL OR c.halt IS NOT NULL AND postbus._would_undo(c, u) AND (c.halted_by = t.halted_by
                OR c.halt = 'timed_out' AND c.finished_at >= t.deadline)) LIMIT 1));
END $$;

-- Whether the task has ended so that no replay of its own can reopen it.
CREATE FUNCTION postbus._is_final(t postbus._tasks) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN t.halt = 'cancelled' THEN true
        WHEN t.halt IS NULL AND t.outcome IS DISTINCT FROM 'failed' THEN false
        WHEN postbus._ending_ancestor(t.ancestors) IS NOT NULL THEN true
        ELSE postbus._is_undone(t) END
$$;

-- The tasks for which _has_outstanding holds, in one pass over the deliveries.
CREATE VIEW postbus._outstanding_tasks AS
SELECT DISTINCT unnest(t.ancestors || t.task_id) AS task_id FROM postbus._tasks t
WHERE task_id IN (SELECT task_id FROM postbus._deliveries WHERE state <> 'dead');

-- The statuses of these tasks. The view `tasks` asks task by task, which suits only a few that are open.
CREATE FUNCTION postbus._statuses_of(p_task_ids text[]) RETURNS TABLE (task_id text, status text)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_open text[] := array(
        SELECT t.task_id FROM postbus._tasks t WHERE t.task_id = ANY (p_task_ids) AND outcome IS NULL);
BEGIN
    RETURN QUERY SELECT t.task_id, outcome FROM postbus._tasks t
        WHERE t.task_id = ANY (p_task_ids) AND outcome IS NOT NULL;
    IF cardinality(v_open) > 500 THEN
        RETURN QUERY SELECT * FROM (SELECT o.task_id, o.status FROM postbus._open_task_statuses o OFFSET 0) o
            WHERE o.task_id = ANY (v_open);
    ELSE
        RETURN QUERY SELECT id, (SELECT v.status FROM postbus.tasks v WHERE v.task_id = id) FROM unnest(v_open) id;
    END IF;
END $$;
