-- Undo messages. A handler stores one before its step begins, and a halt publishes them, the last first.

-- Stores the writes of the kind 'undo', each with one message. Returns the tokens of the runs that come too late, as
-- their task was halted or has failed. What runs after a task's end has nothing that could undo it, and stores none.
CREATE FUNCTION postbus._store_undos(p_steps postbus._step_write[]) RETURNS bigint[] LANGUAGE plpgsql
SET enable_nestloop = on AS $$
DECLARE
    w record;
    t record;
    v_id bigint;
    v_late bigint[];
BEGIN
    FOR w IN SELECT p.delivery_id, p.token, p.name, p.status, p.messages[1] AS message, d.task_id
        FROM unnest(p_steps) WITH ORDINALITY p, LATERAL (
            SELECT task_id FROM postbus._deliveries WHERE id = p.delivery_id AND token = p.token AND NOT after_end
            OFFSET 0) d
        WHERE p.kind = 'undo' ORDER BY d.task_id, p.ordinality
    LOOP
        -- With this lock, a failure either sees the undo or is seen here.
        SELECT halt, outcome, ending, created_at INTO t FROM postbus._tasks WHERE task_id = w.task_id FOR NO KEY UPDATE;
        IF w.status = 'late' THEN
            -- A step that is older than its task was taken over by a fork, and is the original's to undo.
            CONTINUE WHEN t.created_at > (
                SELECT started_at FROM postbus._steps WHERE delivery_id = w.delivery_id AND name = w.name);
            -- New code has given a stored step an undo. It counts until the undoing begins, and goes in its step's
            -- place.
            INSERT INTO postbus._undos (task_id, delivery_id, name, message)
            SELECT w.task_id, w.delivery_id, w.name, to_json(w.message)
            WHERE t.halt IS NULL OR t.ending IN ('halting', 'stopping') ON CONFLICT DO NOTHING;
            CONTINUE WHEN NOT FOUND;
            FOR v_id IN SELECT u.id FROM postbus._undos u LEFT JOIN postbus._steps s USING (delivery_id, name)
                WHERE u.delivery_id = w.delivery_id AND coalesce(s.started_at, 'infinity') > (
                    SELECT started_at FROM postbus._steps WHERE delivery_id = w.delivery_id AND name = w.name)
                ORDER BY u.id
            LOOP
                UPDATE postbus._undos SET id = DEFAULT WHERE id = v_id;
            END LOOP;
        ELSIF t.halt IS NOT NULL OR t.outcome = 'failed' THEN
            v_late := v_late || w.token;
        ELSE
            -- A replay has the step run again. If that is safe and its undo is the same, one undo covers both runs.
            DELETE FROM postbus._undos WHERE task_id = w.task_id AND dropped_step IS NOT NULL
                AND delivery_id = w.delivery_id AND name = w.name AND dropped_step ->> 'once' IS DISTINCT FROM 'true'
                AND (message ->> 'type', message ->> 'payload') = ((w.message).type, (w.message).payload);
            -- A step that runs again may have other arguments, as after a corrected payload.
            INSERT INTO postbus._undos (task_id, delivery_id, name, message)
            VALUES (w.task_id, w.delivery_id, w.name, to_json(w.message))
            ON CONFLICT (delivery_id, name) WHERE dropped_step IS NULL DO UPDATE SET message = excluded.message;
        END IF;
    END LOOP;
    RETURN v_late;
END $$;

-- Whether a halt of the task publishes that undo. Of a task that had completed, only the handlers that the halt cuts
-- short are undone.
CREATE FUNCTION postbus._would_undo(t postbus._tasks, u postbus._undos) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT t.outcome IS DISTINCT FROM 'completed' OR u.published_at IS NOT NULL
        OR EXISTS (SELECT FROM postbus._withdrawn
            WHERE task_id = t.task_id AND reason = t.halt AND delivery_id = u.delivery_id)
        OR EXISTS (SELECT FROM postbus._deliveries
            WHERE id = u.delivery_id AND (stopping OR held OR state || '' <> 'dead'))
$$;

-- Publishes a task's next undo message, once the last is handled. Returns false if none is left. The caller holds the
-- task's row.
CREATE FUNCTION postbus._go_on_undoing(t postbus._tasks) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    u postbus._undos;
    m postbus._outgoing;
BEGIN
    -- A replay with another payload gives the message a new id, which begins as the old one did.
    IF EXISTS (SELECT FROM postbus._deliveries
            WHERE task_id = t.task_id AND starts_with(message_id || '', 'postbus.undo:'))
        OR EXISTS (SELECT FROM postbus._unrouted WHERE message_id = (
            SELECT 'postbus.undo:' || id FROM postbus._undos WHERE task_id = t.task_id AND published_at IS NOT NULL
            ORDER BY id LIMIT 1))
    THEN
        RETURN true;
    END IF;
    SELECT * INTO u FROM postbus._undos due
    WHERE task_id = t.task_id AND published_at IS NULL AND postbus._would_undo(t, due) ORDER BY id DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE postbus._undos SET published_at = postbus._clock() WHERE id = u.id;
    m := json_populate_record(m, u.message);
    m.message_id := 'postbus.undo:' || u.id;
    m.after_end := true;
    m.sender_key := NULL;                   -- so that the mailbox that stored it may handle it
    PERFORM postbus._relay_batch(ARRAY[m], true);
    RETURN true;
END $$;
