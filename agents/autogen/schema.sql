-- Jobs of AutoGen's core agents.

-- AutoGen has no call that ends a job: it is over once nothing is left to handle. So where the sweeper
-- would report such a task as stalled, it ends instead, with the reply to its first message if there is one.
CREATE FUNCTION postbus._end_autogen_job() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    v_first text := 'postbus.start:' || OLD.task_id;
    v_reply jsonb;
BEGIN
    IF NOT EXISTS (SELECT FROM postbus.outbox WHERE message_id = v_first AND left(payload, 12) = '{"$autogen":')
        OR EXISTS (SELECT FROM postbus._unrouted WHERE message_id = v_first)
            AND NOT EXISTS (SELECT FROM postbus.inbox WHERE task_id = OLD.task_id)
    THEN
        RETURN NEW;
    END IF;
    SELECT postbus._jsonb(reply) INTO v_reply FROM postbus.inbox WHERE message_id = v_first AND reply IS NOT NULL;
    IF v_reply -> 'error' IS NULL THEN
        PERFORM postbus._set_outcome(OLD.task_id, 'completed', coalesce(v_reply -> 'value', 'null')::text, NULL);
    ELSE
        PERFORM postbus._set_outcome(OLD.task_id, 'failed', NULL, v_reply -> 'error' ->> 'summary');
    END IF;
    RETURN NULL;    -- skips the update, and with it TaskStalled
END $$;
CREATE TRIGGER end_autogen_job BEFORE UPDATE OF stall_reported ON postbus._tasks
FOR EACH ROW WHEN (NEW.stall_reported AND NOT OLD.stall_reported) EXECUTE FUNCTION postbus._end_autogen_job();

-- A team's run is one delivery, whose steps of the kind 'team' each record one letter that a member has handled. This
-- copies them to the outbox and inbox, where people look. The run itself reads only the steps. After a replay from a
-- step the old copies stay: a letter that is published again has a new id, and a request is the one it was.
CREATE FUNCTION postbus._mirror_team_step() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_record jsonb := NEW.result::jsonb;
    v_worker text := (SELECT worker FROM postbus._deliveries WHERE id = NEW.delivery_id);
BEGIN
    WITH letters AS (
        SELECT m.*, l.place FROM jsonb_array_elements(jsonb_build_array(v_record -> 'request') || (v_record -> 'sent'))
            WITH ORDINALITY l (letter, place),
            jsonb_to_record(nullif(l.letter, 'null')) AS m (
                id text, type text, topic text, recipient text, caused_by text, sender text, payload text, owed jsonb)
        WHERE m.id IS NOT NULL
    ), stored AS (
        INSERT INTO postbus.outbox (
            published_at, depth, priority, wants_reply, after_timeout, message_id, task_id, topic, key, type, sender,
            sender_key, recipient, caused_by, payload)
        SELECT CASE WHEN recipient IS NULL THEN NEW.finished_at ELSE NEW.started_at END, 0, 0, recipient IS NOT NULL,
            false, id, NEW.task_id, topic, NEW.key, type, sender, NEW.key, recipient, caused_by, payload
        FROM letters ORDER BY place
        ON CONFLICT (message_id) DO NOTHING
    )
    -- A letter that no member takes is for the run itself. No step or failure has a negative delivery id.
    INSERT INTO postbus.inbox (delivery_id, started_at, handled_at, attempts, message_id, agent, key, task_id, worker)
    SELECT -NEW.position, h.started_at, NEW.finished_at, 1, h.id, h.agent, NEW.key, NEW.task_id, coalesce(v_worker, '')
    FROM (
        SELECT v_record ->> 'handled', v_record ->> 'agent', NEW.started_at
        UNION ALL
        SELECT id, NEW.agent, NEW.finished_at FROM letters WHERE owed = '[]'
    ) h (id, agent, started_at)
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER mirror_team_step AFTER INSERT ON postbus._steps
FOR EACH ROW WHEN (NEW.kind = 'team') EXECUTE FUNCTION postbus._mirror_team_step();
