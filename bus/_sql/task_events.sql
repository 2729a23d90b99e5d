-- The numbered events of a task, for the HTTP stream and task.events().

-- Numbers a task's events in the order in which they became visible. Positions cannot serve as event ids,
-- since a transaction may commit after one with a higher position. Only watched tasks have rows here.
CREATE TABLE postbus._task_events (
    task_id text COLLATE "C",
    number bigint,
    kind text COLLATE "C" NOT NULL,
    source bigint NOT NULL,                 -- tells its row from the others of that kind
    data json NOT NULL,                     -- of a message, only its id; a progress is JSON in a string
    PRIMARY KEY (task_id, number)
);

-- Whether the task's ending has more to tell, with no person's help. An undo that is held stops those of the ancestors.
CREATE FUNCTION postbus._is_still_ending(t postbus._tasks) RETURNS boolean LANGUAGE plpgsql STABLE
SET jit = off SET enable_seqscan = off AS $$
BEGIN
    IF t.ending IS DISTINCT FROM 'undoing' THEN
        RETURN t.ending IS NOT NULL;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM postbus._subtree(t.task_id) s, LATERAL (
            SELECT FROM postbus._deliveries d
            WHERE task_id = s.task_id AND starts_with(message_id || '', 'postbus.undo:')
                AND (state IN ('dead', 'paused')
                    OR (SELECT state IN ('dead', 'paused') FROM postbus._deliveries
                        WHERE agent = d.agent AND tenant = d.tenant AND key = d.key AND held))
            UNION ALL
            SELECT FROM postbus._undos u WHERE task_id = s.task_id AND published_at IS NOT NULL
                AND (SELECT true FROM postbus._unrouted WHERE message_id = 'postbus.undo:' || u.id)
            LIMIT 1) held);
END $$;

-- Numbers what is new, and returns the last number. With the lock held until commit, a reader that sees a
-- number has all before it.
CREATE FUNCTION postbus._number_task_events(p_task_id text) RETURNS bigint
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off SET work_mem = '64MB' AS $$
DECLARE
    v_last bigint;
    v_status text;
    v_added bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('postbus.events'), hashtext(p_task_id));
    IF NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = p_task_id) THEN   -- it went during the wait for the lock
        RETURN 0;
    END IF;
    SELECT coalesce(max(number), 0) INTO v_last FROM postbus._task_events WHERE task_id = p_task_id;
    SELECT data ->> 'status' INTO v_status FROM postbus._task_events
    WHERE task_id = p_task_id AND kind = 'status' ORDER BY number DESC LIMIT 1;
    -- One statement, so the status comes with all that led to it.
    WITH known AS MATERIALIZED (
        SELECT kind, source FROM postbus._task_events WHERE task_id = p_task_id
    ), fresh (at, rank, kind, source, data) AS (
        SELECT finished_at, 1, 'step', position, json_build_object(
            'message_id', message_id, 'agent', agent, 'key', key, 'name', name, 'kind', shown_kind, 'status', status,
            'error', error, 'finished_at', finished_at)
        FROM postbus._step_statuses WHERE task_id = p_task_id AND status IN ('done', 'failed', 'timed_out')
            AND position NOT IN (SELECT source FROM known WHERE kind = 'step')
        UNION ALL
        SELECT failed_at, 2, 'failure', id, json_build_object(
            'message_id', message_id, 'agent', agent, 'key', key, 'attempt', attempt, 'crashed', crashed,
            'error', error, 'failed_at', failed_at)
        FROM postbus._failures WHERE task_id = p_task_id AND id NOT IN (SELECT source FROM known WHERE kind = 'failure')
        UNION ALL
        SELECT handled_at, 3, 'handled', position, json_build_object(
            'message_id', message_id, 'agent', agent, 'key', key, 'attempts', attempts, 'worker', worker,
            'started_at', started_at, 'handled_at', handled_at)
        FROM postbus.inbox WHERE task_id = p_task_id
            AND position NOT IN (SELECT source FROM known WHERE kind = 'handled')
        UNION ALL
        SELECT published_at, 4, 'message', position, json_build_object('message_id', message_id)
        FROM postbus.outbox WHERE task_id = p_task_id
            AND position NOT IN (SELECT source FROM known WHERE kind = 'message')
        UNION ALL
        SELECT withdrawn_at, 5, 'withdrawn', source, json_build_object(
            'message_id', message_id, 'agent', agent, 'key', key, 'reason', reason, 'withdrawn_at', withdrawn_at)
        -- A replay brings a delivery back, and it may be withdrawn again.
        FROM postbus._withdrawn,
            hashtextextended(concat_ws('/', delivery_id, agent, key, extract(epoch FROM withdrawn_at)), 0) source
        WHERE task_id = p_task_id AND source NOT IN (SELECT k.source FROM known k WHERE kind = 'withdrawn')
        UNION ALL
        SELECT e.at, e.rank, 'child', source,
            json_build_object('task_id', c.task_id, 'status', e.status, 'error', e.error)
        FROM postbus._tasks c, LATERAL (
            SELECT c.created_at, 6, 'started', NULL
            UNION ALL
            SELECT finished_at, 7, status, error FROM postbus.tasks WHERE task_id = c.task_id
                AND (c.outcome IS NOT NULL
                    OR (SELECT true FROM postbus._deliveries
                        WHERE task_id = c.task_id AND state || '' = 'dead' LIMIT 1))
                AND (status = c.outcome OR status = 'failed')
        ) e (at, rank, status, error),
            hashtextextended(concat_ws('/', c.task_id, e.rank, extract(epoch FROM e.at)), 0) source
        WHERE c.parent_id = p_task_id AND source NOT IN (SELECT k.source FROM known k WHERE kind = 'child')
        UNION ALL
        SELECT at, 0, 'progress', source, json_build_object('value', value, 'reported_at', at)
        FROM postbus._progress, hashtextextended(value, 0) source
        WHERE task_id = p_task_id AND source NOT IN (SELECT k.source FROM known k WHERE kind = 'progress')
        UNION ALL
        SELECT 'infinity', 8, 'status', 0, json_build_object('task_id', task_id, 'status', status, 'error', error)
        FROM postbus.tasks WHERE task_id = p_task_id AND status IS DISTINCT FROM v_status
    )
    INSERT INTO postbus._task_events (task_id, number, kind, source, data)
    SELECT p_task_id, v_last + row_number() OVER (ORDER BY at, rank, source), kind, source, data FROM fresh;
    GET DIAGNOSTICS v_added = ROW_COUNT;
    -- Only the latest progress is kept, so the numbers have gaps.
    IF v_added > 0 THEN
        DELETE FROM postbus._task_events WHERE task_id = p_task_id AND kind = 'progress' AND number <= v_last
            AND EXISTS (SELECT FROM postbus._task_events
                WHERE task_id = p_task_id AND number > v_last AND kind = 'progress');
    END IF;
    -- A halt's clean-up and undo come after its status, which is told again as the stream's last event.
    INSERT INTO postbus._task_events (task_id, number, kind, source, data)
    SELECT p_task_id, v_last + v_added + 1, 'status', 0, data FROM postbus._task_events
    WHERE task_id = p_task_id AND kind = 'status'
        AND (SELECT kind FROM postbus._task_events WHERE task_id = p_task_id AND number = v_last + v_added) <> 'status'
        AND (SELECT halted_by IS NOT NULL AND NOT postbus._is_still_ending(t) FROM postbus._tasks t WHERE task_id = p_task_id)
    ORDER BY number DESC LIMIT 1;
    RETURN v_last + v_added + FOUND::integer;
END $$;
