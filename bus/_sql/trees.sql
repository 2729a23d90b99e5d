-- Trees of tasks. A task lists its ancestors, so what holds it back is a few lookups away, and nothing is copied down.

-- The ancestors of a new child of that task.
CREATE FUNCTION postbus._ancestors_under(p_parent_id text) RETURNS text[] LANGUAGE plpgsql STRICT
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_line text[] := (SELECT ancestors || task_id FROM postbus._tasks WHERE task_id = p_parent_id);
BEGIN
    IF cardinality(v_line) > 50 THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = format(
            'A child of task %L would have more than 50 ancestors, so tasks may be starting each other for ever. '
            'Nothing was published. If a task is meant to start its successor, pass detached=True to ctx.start, '
            'and replay.', p_parent_id);
    END IF;
    RETURN v_line;
END $$;

-- The task and its descendants, parents first. A caller that stops early does not pay for the rest.
CREATE FUNCTION postbus._subtree(p_task_id text) RETURNS TABLE (task_id text) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE tree (task_id) AS (
        SELECT p_task_id COLLATE "C"
        UNION ALL
        SELECT unnest(array(SELECT c.task_id FROM postbus._tasks c WHERE c.parent_id = tree.task_id)) FROM tree
    )
    SELECT task_id FROM tree
$$;

-- Whether anything in the task's subtree may yet run. Its limits hold for that long, whatever its outcome.
CREATE FUNCTION postbus._has_outstanding(p_task_id text) RETURNS boolean LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._subtree(p_task_id) t
        WHERE (SELECT true FROM postbus._deliveries d WHERE d.task_id = t.task_id AND state || '' <> 'dead' LIMIT 1));
END $$;

-- Has a row if one of the task's children has no outcome.
CREATE FUNCTION postbus._open_child(p_task_id text) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._tasks WHERE parent_id = p_task_id AND outcome IS NULL LIMIT 1
$$;

-- Whether the task itself is a cause of a pause, for itself and its descendants.
CREATE FUNCTION postbus._pauses(t postbus._tasks) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT t.paused_by_hand OR t.over_budget OR t.lacks_price OR t.loop_found IS NOT NULL $$;

-- Whether the task's deadline has passed, and the sweeper has yet to act on that.
CREATE FUNCTION postbus._is_overdue(t postbus._tasks, p_now timestamptz) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT (t.deadline <= p_now) IS TRUE AND NOT t.deadline_is_over $$;

-- The first of these tasks that is a cause of a pause, or null.
CREATE FUNCTION postbus._pausing(p_task_ids text[]) RETURNS text LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT task_id FROM postbus._tasks t WHERE task_id = ANY (p_task_ids) AND postbus._pauses(t)
        ORDER BY array_position(p_task_ids, task_id) LIMIT 1);
END $$;

-- Whether the task's deliveries are held back by its own pause or by an ancestor's. It may have an outcome.
CREATE FUNCTION postbus._is_paused(t postbus._tasks) RETURNS boolean LANGUAGE sql STABLE
AS $$ SELECT postbus._pauses(t) OR t.ancestors IS NOT NULL AND postbus._pausing(t.ancestors) IS NOT NULL $$;

-- Whether the task itself gives a claim a reason to look closer.
CREATE FUNCTION postbus._bars(t postbus._tasks, p_now timestamptz) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT t.halt IS NOT NULL OR postbus._pauses(t) OR postbus._is_overdue(t, p_now) $$;

-- As _bars, for a task's ancestors. One that failed ends its children too.
CREATE FUNCTION postbus._ancestor_bars(p_ancestors text[], p_now timestamptz) RETURNS boolean LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._tasks t
        WHERE task_id = ANY (p_ancestors) AND (postbus._bars(t, p_now) OR outcome = 'failed'));
END $$;

-- Whether _drop_halted must look at the task's deliveries before any starts.
CREATE FUNCTION postbus._bars_claims(t postbus._tasks, p_now timestamptz) RETURNS boolean LANGUAGE sql STABLE
AS $$ SELECT postbus._bars(t, p_now) OR t.ancestors IS NOT NULL AND postbus._ancestor_bars(t.ancestors, p_now) $$;
