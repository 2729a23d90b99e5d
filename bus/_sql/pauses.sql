-- Pauses and budgets. Both cover a task's descendants, and outlast its outcome. spending.sql counts against budgets.

-- Since when the oldest pause of these tasks has lasted. Null if none has one.
CREATE FUNCTION postbus._paused_since(p_task_ids text[]) RETURNS timestamptz LANGUAGE plpgsql STABLE STRICT
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT min(paused_at) FROM postbus._tasks WHERE task_id = ANY (p_task_ids));
END $$;

-- Whether a wait's time is up. That of an ask or a join stands still in a pause, as does what it waits for.
CREATE FUNCTION postbus._time_is_up(s postbus._steps, p_now timestamptz) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN (s.wake_at <= p_now) IS NOT TRUE THEN false WHEN s.kind NOT IN ('ask', 'join') THEN true
        ELSE (s.wake_at > (SELECT postbus._paused_since(ancestors || task_id) FROM postbus._tasks
            WHERE task_id = s.task_id)) IS NOT TRUE END
$$;

-- Gives the asks and joins in a subtree the time back that the pause of its root took. Where pauses overlap, the one
-- that ends last accounts for the time that they share.
CREATE FUNCTION postbus._put_off_time_outs(t postbus._tasks, p_subtree text[], p_now timestamptz) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = on AS $$
BEGIN
    UPDATE postbus._steps s SET wake_at = wake_at + greatest(interval '0', least(p_now, (
            SELECT postbus._paused_since(array_remove(ancestors || task_id, t.task_id)) FROM postbus._tasks
            WHERE task_id = s.task_id)) - greatest(t.paused_at, s.started_at))
    WHERE delivery_id = ANY (array(SELECT id FROM postbus._deliveries WHERE task_id = ANY (p_subtree)))
        AND kind IN ('ask', 'join') AND status || '' = 'waiting' AND wake_at > t.paused_at;
END $$;

-- Applies a change of a task's pause to its subtree, and returns whether the task is paused. Call it after updating
-- the task's row: a claim sets deliveries aside only while it holds a share of that row, so none can be missed here.
CREATE FUNCTION postbus._apply_pause(p_task_id text) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_subtree text[];
    v_ids bigint[];
    t postbus._tasks;
BEGIN
    SELECT * INTO t FROM postbus._tasks WHERE task_id = p_task_id;
    IF postbus._pauses(t) THEN
        IF t.paused_at IS NULL THEN
            UPDATE postbus._tasks SET paused_at = v_now WHERE task_id = p_task_id;
            -- Every worker: one may be claiming a delivery of this task right now, unseen.
            PERFORM postbus._request_recheck(array(SELECT name FROM postbus._workers));
        END IF;
        RETURN true;
    END IF;
    v_subtree := array(SELECT task_id FROM postbus._subtree(p_task_id));
    IF t.paused_at IS NOT NULL THEN
        PERFORM postbus._put_off_time_outs(t, v_subtree, v_now);
        UPDATE postbus._tasks SET paused_at = NULL WHERE task_id = p_task_id;
    END IF;
    -- A claim sets aside again what another pause still holds.
    WITH resumed AS (
        UPDATE postbus._deliveries SET state = 'ready', run_at = v_now
        WHERE task_id = ANY (v_subtree) AND state = 'paused' RETURNING id
    )
    SELECT array_agg(id) INTO v_ids FROM resumed;
    PERFORM postbus._notify_unclaimed(v_ids);
    RETURN postbus._is_paused(t);
END $$;

-- How many messages count against the task's budget. They are counted as they come only under a limit, so a first
-- limit starts from this.
CREATE FUNCTION postbus._count_messages(p_task_id text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT 1 + count(*) FROM postbus.outbox
    WHERE task_id = ANY (array(SELECT task_id FROM postbus._subtree(p_task_id)))
        AND sender <> 'postbus' AND message_id <> 'postbus.start:' || p_task_id
$$;
