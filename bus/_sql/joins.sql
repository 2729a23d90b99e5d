-- Joins: waits for other tasks. The sweeper counts their endings down, so a join of n tasks wakes its handler once.

-- How the task has ended, or null. Like task.result(), it takes one for failed that has only dead letters left.
CREATE FUNCTION postbus._ended_as(t postbus._tasks) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(t.outcome, CASE
        WHEN (SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND state || '' = 'dead' LIMIT 1)
        THEN CASE postbus._open_status(t.task_id) WHEN 'failed' THEN 'failed' END END);
END $$;

-- Those of the tasks that have ended, and how. One that was pruned counts as failed.
CREATE FUNCTION postbus._endings_of(p_task_ids text[]) RETURNS TABLE (task_id text, status text)
LANGUAGE sql STABLE AS $$
    SELECT * FROM (
        SELECT id, (
            SELECT postbus._ended_as(t) FROM postbus._tasks t WHERE t.task_id = id UNION ALL SELECT 'failed' LIMIT 1)
        FROM unnest(p_task_ids) id OFFSET 0
    ) e (task_id, status) WHERE status IS NOT NULL
$$;

-- Sets a join's counts by how its tasks stand now, and returns whether it has what it waits for.
CREATE FUNCTION postbus._recount_join(j postbus._joins) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_ended text[];
    v_completed bigint;
    v_is_met boolean;
BEGIN
    SELECT array_agg(task_id), count(*) FILTER (WHERE status = 'completed') INTO v_ended, v_completed
    FROM postbus._endings_of(j.task_ids);
    j.endings_left := cardinality(j.task_ids) - coalesce(cardinality(v_ended), 0);
    j.completions_left := j.at_least - v_completed;
    v_is_met := least(j.endings_left, j.completions_left) <= 0;
    UPDATE postbus._joins SET endings_left = j.endings_left, completions_left = j.completions_left,
        met_at = CASE WHEN v_is_met THEN coalesce(met_at, postbus._clock()) END
    WHERE delivery_id = j.delivery_id AND name = j.name;
    DELETE FROM postbus._awaited WHERE delivery_id = j.delivery_id AND name = j.name;
    IF NOT v_is_met THEN
        -- A task that is ending right now does not see its row here, so the sweeper looks at each once more.
        WITH awaited AS (
            INSERT INTO postbus._awaited (delivery_id, name, task_id)
            SELECT j.delivery_id, j.name, id FROM (SELECT unnest(j.task_ids) EXCEPT SELECT unnest(v_ended)) open (id)
            RETURNING task_id
        )
        INSERT INTO postbus._stall_checks (task_id) SELECT task_id FROM awaited;
    END IF;
    RETURN v_is_met;
END $$;

-- Why the wait could never end, or null.
CREATE FUNCTION postbus._join_refusal(s postbus._steps, p_task_ids text[]) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_line text[] := (SELECT ancestors || task_id FROM postbus._tasks WHERE task_id = s.task_id);
    v_tenant text := (SELECT tenant FROM postbus._deliveries WHERE id = s.delivery_id);
    v_id text;
BEGIN
    SELECT id INTO v_id FROM unnest(p_task_ids) id
    WHERE (SELECT v_tenant IN ('', tenant) FROM postbus._tasks WHERE task_id = id) IS NOT TRUE LIMIT 1;
    IF FOUND THEN
        RETURN format('There is no task %L to wait for. Pass the id that start returned. If the task has ended, '
            'retention may have removed it.', v_id);
    END IF;
    SELECT id INTO v_id FROM unnest(p_task_ids) id WHERE id = ANY (v_line) LIMIT 1;
    IF FOUND THEN
        RETURN format('Task %L cannot wait for %s. Pass what it needs in its first message, or ask for it.', s.task_id,
            CASE WHEN v_id = s.task_id THEN 'itself' ELSE format('its ancestor %L', v_id) END);
    END IF;
    SELECT q.task_id INTO v_id FROM postbus._deliveries q
    WHERE agent = s.agent AND tenant = v_tenant AND key = s.key
        AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
        AND q.task_id || '' IN (SELECT unnest(p_task_ids))
        AND (SELECT held FROM postbus._deliveries WHERE id = s.delivery_id)
        AND (SELECT outcome IS NULL FROM postbus._tasks WHERE task_id = q.task_id)
        AND (wants_reply OR (SELECT true FROM postbus._deliveries o
            WHERE o.task_id = q.task_id AND (o.agent || '', o.key || '') <> (s.agent, s.key) LIMIT 1) IS NULL)
    LIMIT 1;
    IF FOUND THEN
        RETURN format('Wait cycle: task %L needs the mailbox %s/%s, which this handler holds while it waits for that '
            'task. Start the task with another key=.', v_id, s.agent, s.key);
    END IF;
    WITH RECURSIVE chain (first, task_id) AS (
        SELECT id COLLATE "C", id COLLATE "C" FROM unnest(p_task_ids) id
        WHERE (SELECT true FROM postbus._awaited WHERE task_id = s.task_id LIMIT 1) AND s.wake_at IS NULL
        UNION
        SELECT c.first, a.task_id FROM chain c, LATERAL (
            SELECT w.delivery_id, w.name FROM postbus._deliveries d, LATERAL (
                SELECT * FROM postbus._steps WHERE delivery_id = d.id AND kind = 'join' AND status || '' = 'waiting'
                    AND wake_at IS NULL OFFSET 0) w
            WHERE d.task_id = c.task_id OFFSET 0) waits, LATERAL (
            SELECT task_id FROM postbus._awaited WHERE delivery_id = waits.delivery_id AND name = waits.name OFFSET 0) a
    )
    SELECT first INTO v_id FROM chain WHERE task_id = s.task_id LIMIT 1;
    RETURN CASE WHEN FOUND THEN format('Wait cycle: task %L waits for task %L, which is waiting for it. '
        'Have one of them send a message instead.', s.task_id, v_id) END;
END $$;

-- Begins a join, unless an earlier write has. p_members is JSON: {"task_ids": [...], "at_least": a number or null}.
CREATE FUNCTION postbus._open_join(s postbus._steps, p_members text) RETURNS void LANGUAGE plpgsql
SET enable_nestloop = on AS $$
DECLARE
    j postbus._joins;
    v_task_ids text[];
BEGIN
    IF EXISTS (SELECT FROM postbus._joins WHERE delivery_id = s.delivery_id AND name = s.name) THEN
        RETURN;
    END IF;
    v_task_ids := array(SELECT json_array_elements_text(p_members::json -> 'task_ids'));
    INSERT INTO postbus._joins (delivery_id, name, task_ids, at_least, refusal)
    VALUES (s.delivery_id, s.name, v_task_ids, (p_members::json ->> 'at_least')::integer,
        postbus._join_refusal(s, v_task_ids))
    RETURNING * INTO j;
    IF j.refusal IS NULL THEN
        PERFORM postbus._recount_join(j);
    ELSE
        UPDATE postbus._joins SET met_at = postbus._clock() WHERE delivery_id = s.delivery_id AND name = s.name;
    END IF;
END $$;

-- The wait with its outcome, if it has one by now. Its result is JSON: [task id, status, result as text, error] for
-- each task that has ended, also when the time is up.
CREATE FUNCTION postbus._resolve_join(s postbus._steps, p_time_is_up boolean) RETURNS postbus._steps LANGUAGE plpgsql
SET enable_nestloop = on AS $$
DECLARE
    j postbus._joins;
    v_is_met boolean;
BEGIN
    SELECT * INTO j FROM postbus._joins
    WHERE delivery_id = s.delivery_id AND name = s.name AND (met_at IS NOT NULL OR p_time_is_up) FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN s;
    ELSIF j.refusal IS NOT NULL THEN
        s.status := 'failed';
        s.error := j.refusal;
        RETURN s;
    END IF;
    -- One snapshot gives the result and says whether it is enough: a replay may have reopened a task since the count.
    SELECT coalesce(json_agg(json_build_array(e.task_id, e.status, t.result, CASE
            WHEN t.task_id IS NULL THEN 'The task was pruned or erased.' WHEN t.outcome IS NOT NULL THEN t.error
            ELSE (SELECT error FROM postbus.tasks WHERE task_id = e.task_id) END)), '[]')::text,
        count(*) = cardinality(j.task_ids) OR (count(*) FILTER (WHERE e.status = 'completed') >= j.at_least) IS TRUE
    INTO s.result, v_is_met FROM postbus._endings_of(j.task_ids) e LEFT JOIN LATERAL (
        SELECT task_id, outcome, result, error FROM postbus._tasks WHERE task_id = e.task_id OFFSET 0) t ON true;
    IF v_is_met OR p_time_is_up THEN
        s.status := CASE WHEN v_is_met THEN 'done' ELSE 'timed_out' END;
        s.result_type := extract(epoch FROM s.wake_at - postbus._clock());
        DELETE FROM postbus._awaited WHERE delivery_id = s.delivery_id AND name = s.name;
    ELSE
        s.result := NULL;
        PERFORM postbus._recount_join(j);
    END IF;
    RETURN s;
END $$;

-- Counts down the joins for those of the tasks that have ended, and has the handlers woken that wait for no more.
-- The caller holds the tasks' rows, so none is getting its outcome in a transaction that saw no join.
CREATE FUNCTION postbus._count_endings(p_task_ids text[]) RETURNS void LANGUAGE plpgsql SET enable_nestloop = on AS $$
DECLARE
    c record;
BEGIN
    p_task_ids := array(SELECT DISTINCT task_id FROM postbus._awaited WHERE task_id = ANY (p_task_ids));
    IF cardinality(p_task_ids) = 0 THEN
        RETURN;
    END IF;
    FOR c IN
        SELECT delivery_id, name, array_agg(e.task_id) AS ended,
            array_agg(e.task_id) FILTER (WHERE status = 'completed') AS completed
        FROM postbus._endings_of(p_task_ids) e, LATERAL (
            SELECT delivery_id, name FROM postbus._awaited WHERE task_id = e.task_id OFFSET 0) a
        GROUP BY delivery_id, name ORDER BY delivery_id, name
    LOOP
        PERFORM FROM postbus._joins WHERE delivery_id = c.delivery_id AND name = c.name FOR NO KEY UPDATE;
        WITH counted AS (
            DELETE FROM postbus._awaited WHERE delivery_id = c.delivery_id AND name = c.name AND task_id = ANY (c.ended)
            RETURNING task_id
        ), counts AS (
            SELECT count(*) AS endings, count(*) FILTER (WHERE task_id IN (SELECT unnest(c.completed))) AS completions
            FROM counted
        ), met AS (
            UPDATE postbus._joins SET endings_left = endings_left - endings,
                completions_left = completions_left - completions,
                met_at = CASE WHEN least(endings_left - endings, completions_left - completions) <= 0
                    THEN postbus._clock() END
            FROM counts WHERE delivery_id = c.delivery_id AND name = c.name AND met_at IS NULL RETURNING met_at
        )
        INSERT INTO postbus._wakeups (task_id, awaits)
        SELECT task_id, awaits FROM postbus._steps WHERE delivery_id = c.delivery_id AND name = c.name
            AND (SELECT met_at FROM met) IS NOT NULL;
    END LOOP;
END $$;
