-- Signals and answers. A signal queues for whichever wait of its name comes. An answer, and a signal to an approval or
-- a person's turn, is for the one wait that was open when it was sent.

-- Names one asking. A wait that is dropped and begun again has another id, as has its like in another database.
CREATE FUNCTION postbus._wait_id(s postbus._steps) RETURNS text LANGUAGE sql STABLE
AS $$ SELECT s.delivery_id || '-' || left(encode(sha256(int8send(s.position) || timestamptz_send(s.started_at)), 'hex'), 10) $$;

-- The signal that a wait would take: the oldest of its own, or else of the queue, and none that came after its
-- time-out. All fields are null if there is none.
CREATE FUNCTION postbus._next_signal(s postbus._steps) RETURNS postbus._signals LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    g postbus._signals;
BEGIN
    SELECT * INTO g FROM postbus._signals WHERE wait_id = postbus._wait_id(s) AND taken_at IS NULL
        AND sent_at <= coalesce(s.wake_at, 'infinity') ORDER BY position LIMIT 1;
    IF NOT FOUND AND s.question IS NULL THEN
        SELECT * INTO g FROM postbus._signals WHERE task_id = s.task_id AND name = s.awaits AND taken_at IS NULL
            AND wait_id IS NULL AND sent_at <= coalesce(s.wake_at, 'infinity') ORDER BY position LIMIT 1;
    END IF;
    RETURN g;
END $$;

-- Takes a signal for a wait or, with a reason, sets it aside. Returns false if another wait has taken it.
CREATE FUNCTION postbus._take_signal(s postbus._steps, p_id text, p_set_aside text) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
BEGIN
    -- The record gives a prompt only to what was sent while that prompt was shown.
    UPDATE postbus._signals SET taken_at = v_now, set_aside = p_set_aside, details = s.details,
        prompt = CASE WHEN s.question IS NOT NULL THEN s.prompt ELSE prompt END
    WHERE (task_id, name, signal_id) = (s.task_id, s.awaits, p_id) AND taken_at IS NULL;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF s.question IS NOT NULL AND p_set_aside IS NULL THEN
        UPDATE postbus._signals
        SET taken_at = v_now, set_aside = 'Another answer came first.', prompt = s.prompt, details = s.details
        WHERE wait_id = postbus._wait_id(s) AND taken_at IS NULL;
    END IF;
    RETURN true;
END $$;

-- Gives back the signal of a wait that was cancelled as it took it, so that the next wait gets it.
CREATE FUNCTION postbus._give_back_signal(p_delivery_id bigint, p_name text) RETURNS void LANGUAGE sql AS $$
    UPDATE postbus._signals g SET taken_at = NULL FROM postbus._steps s
    WHERE (s.delivery_id, s.name, s.status) = (p_delivery_id, p_name, 'done')
        AND (g.task_id, g.name, g.signal_id) = (s.task_id, s.awaits, s.result_type);
    UPDATE postbus._steps SET status = 'abandoned', result = NULL, result_type = NULL, actor = NULL,
        finished_at = NULL, seen = NULL
    WHERE (delivery_id, name, status) = (p_delivery_id, p_name, 'done');
$$;

-- New code may give an open wait another type, or its first prompt. A prompt that people may have seen never changes.
CREATE FUNCTION postbus._update_question(s postbus._steps, q postbus._question, p_digest text) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
    IF s.schema IS DISTINCT FROM q.schema OR s.prompt IS NULL AND q.prompt IS NOT NULL THEN
        UPDATE postbus._steps SET schema = q.schema, prompt = coalesce(prompt, q.prompt),
            digest = coalesce(digest, p_digest)
        WHERE delivery_id = s.delivery_id AND name = s.name;
    END IF;
END $$;

-- Whether the task's end leaves nothing to approve. What is marked after_end runs in the ended task.
CREATE FUNCTION postbus._is_over(t postbus._tasks, p_after_end boolean, p_now timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN t.outcome IS NULL THEN (t.deadline <= p_now) IS TRUE
        ELSE t.halts_all OR NOT p_after_end END
$$;

-- The approval or turn that a signal would answer, and how its sending ends: see _send_signal. It locks that wait
-- as _lock_wait does, and runs as its owner, since a publisher may read no step.
CREATE FUNCTION postbus._question_for(p_task_id text, p_name text, p_id text, OUT wait_id text, OUT ending text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v record;
BEGIN
    ending := 'sent';
    IF NOT EXISTS (SELECT FROM postbus._steps WHERE task_id = p_task_id AND awaits = p_name AND question IS NOT NULL)
        OR EXISTS (SELECT FROM postbus._signals WHERE (task_id, name, signal_id) = (p_task_id, p_name, p_id))
    THEN
        RETURN;
    END IF;
    PERFORM FROM postbus._steps WHERE task_id = p_task_id AND awaits = p_name AND question IS NOT NULL
        AND status = 'waiting' ORDER BY position FOR NO KEY UPDATE;
    SELECT count(*), min(postbus._wait_id(s)) AS id, bool_and(s.question IS NULL) AS queues,
        bool_or((postbus._next_signal(s)).wait_id IS NOT NULL) AS has_answer,
        bool_or(s.question = 'approval' AND postbus._is_over(t, d.after_end, v_now)) AS is_over
    INTO v FROM postbus._steps s JOIN postbus._deliveries d ON d.id = s.delivery_id, postbus._tasks t
    WHERE s.awaits = p_name AND coalesce(s.task_id, '') = p_task_id AND s.status = 'waiting'
        AND coalesce(s.wake_at, 'infinity') > v_now AND t.task_id = p_task_id;
    IF v.queues IS NOT TRUE THEN
        wait_id := v.id;
        ending := CASE WHEN v.count = 0 THEN 'closed' WHEN v.count > 1 THEN 'several' WHEN v.is_over THEN 'task ended'
            WHEN v.has_answer THEN 'second' ELSE 'sent' END;
    END IF;
END $$;

-- The handler holds this lock while it looks for an outcome, so no time-out passes an answer that was accepted. Of two
-- people who answer at once, the second then sees the first one's answer. It runs as its owner, since a role that may
-- answer may update no step.
CREATE FUNCTION postbus._lock_wait(p_delivery_id bigint, p_name text, p_wait_id text) RETURNS boolean LANGUAGE sql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT true FROM postbus._steps s
    WHERE delivery_id = p_delivery_id AND name = p_name AND postbus._wait_id(s) = p_wait_id FOR NO KEY UPDATE
$$;

-- Stores a signal, and has its waiters woken. Returns false if its id is taken.
CREATE FUNCTION postbus._store_signal(
    p_task_id text, p_name text, p_value text, p_id text, p_actor text, p_wait_id text, p_prompt text, p_details text,
    p_now timestamptz, p_unset text DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._signals (sent_at, task_id, name, signal_id, value, actor, wait_id, prompt, details, unset)
    VALUES (p_now, p_task_id, p_name, p_id, p_value, p_actor, p_wait_id, p_prompt, p_details, p_unset)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO postbus._wakeups (task_id, awaits) VALUES (p_task_id, p_name);
    PERFORM pg_notify('postbus_answers', '');
    RETURN true;
END $$;

-- Sends a signal. It may run in a caller's transaction. It returns 'sent', or 'second' if the
-- question has an answer that its handler has yet to check. With any other word, nothing was sent.
-- With p_unset, the value's mask, a repeat is compared with the first.
CREATE FUNCTION postbus._send_signal(
    p_task_id text, p_name text, p_value text, p_id text, p_actor text, p_unset text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    q record;
BEGIN
    IF NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = p_task_id) THEN
        RETURN 'no task';
    END IF;
    q := postbus._question_for(p_task_id, p_name, p_id);
    IF q.ending NOT IN ('sent', 'second') THEN
        RETURN q.ending;
    ELSIF postbus._store_signal(p_task_id, p_name, p_value, p_id, p_actor, q.wait_id, NULL, NULL, v_now, p_unset) THEN
        RETURN q.ending;
    ELSIF p_unset IS NOT NULL AND postbus._signal_conflicts(p_task_id, p_name, p_id, p_value, p_unset) THEN
        RETURN 'conflict';
    END IF;
    RETURN q.ending;
END $$;
