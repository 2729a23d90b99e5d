-- The guard against loops that branch. Publishing pays nothing for it: the sweeper samples the outbox, and
-- recovery/sweep/loops.py judges the samples by their ancestry.

-- The outbox position up to which messages were sampled.
CREATE TABLE postbus._loop_cursor (
    is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    position bigint NOT NULL
) WITH (fillfactor = 30, vacuum_truncate = false);

-- The outbox positions of the messages that were sampled in each tree.
CREATE TABLE postbus._loop_samples (
    root_id text COLLATE "C" PRIMARY KEY,   -- as _guarded_root gives it
    newest bigint NOT NULL,
    positions bigint[] NOT NULL,
    wanted integer NOT NULL DEFAULT 125     -- how many make a look due. The first comes soonest.
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX loop_samples_by_age ON postbus._loop_samples (newest);

-- The root of a message's tree, or null if a budget of messages or a resume has replaced the guard. It is '' for a
-- message that no tree holds together with its cause: one with no task, or the start of a detached task.
CREATE FUNCTION postbus._guarded_root(p_message_id text, p_task_id text) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p_task_id IS NULL THEN '' ELSE (
        SELECT coalesce(t.ancestors[1], CASE p_message_id WHEN 'postbus.start:' || t.task_id THEN '' ELSE t.task_id END)
        FROM postbus._tasks t WHERE t.task_id = p_task_id AND (
            SELECT true FROM postbus._tasks l
            WHERE l.task_id = ANY (t.ancestors || t.task_id)
                AND (l.max_messages IS NOT NULL OR l.may_loop) LIMIT 1) IS NULL
    ) END OFFSET 0
$$;

-- Has a row, with the positions that are yet to be sampled, if they are enough to be worth a chore. It reads the
-- outbox's counter, as its owner: a look at the index would step over every row of a large publish yet to commit.
CREATE FUNCTION postbus._unsampled() RETURNS TABLE (after bigint, newest bigint) LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT * FROM (
        SELECT coalesce((SELECT position FROM postbus._loop_cursor WHERE is_only_row), 0) AS after,
            (SELECT last_value FROM postbus.outbox_position_seq) AS newest OFFSET 0) span
    WHERE span.newest >= span.after + 250;
END $$;

-- Samples one in eight of the new messages. Returns the samples of each tree that has gathered enough, and keeps some
-- of those, so that the next look spans more generations. A message that commits late is missed, which a sample can
-- bear.
CREATE FUNCTION postbus._sample_messages() RETURNS SETOF postbus._loop_samples LANGUAGE plpgsql SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    span record;
    v_full postbus._loop_samples[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('postbus.loops'), 0) THEN
        RETURN;
    END IF;
    SELECT * INTO span FROM postbus._unsampled();
    IF NOT FOUND THEN
        RETURN;
    END IF;
    INSERT INTO postbus._loop_cursor (position) VALUES (span.newest)
    ON CONFLICT (is_only_row) DO UPDATE SET position = excluded.position;
    DELETE FROM postbus._loop_samples WHERE newest < span.newest - 200000;
    -- A loop that branches piles deliveries up, so a bus with few has none.
    IF NOT EXISTS (SELECT FROM (SELECT id FROM postbus._deliveries ORDER BY id DESC OFFSET 300 LIMIT 1) pile) THEN
        RETURN;
    END IF;
    WITH picked AS MATERIALIZED (
        -- At random within each eight, or agents that take turns could be sampled unevenly.
        SELECT first + floor(random() * 8)::bigint AS position
        FROM generate_series(greatest(span.after, span.newest - 20000) + 1, span.newest, 8) first
    ), added AS (
        INSERT INTO postbus._loop_samples AS old (root_id, newest, positions)
        SELECT root_id, span.newest, array_agg(p.position ORDER BY p.position)
        FROM picked p, LATERAL (
            SELECT message_id, task_id FROM postbus.outbox o
            WHERE o.position = p.position AND caused_by IS NOT NULL OFFSET 0
        ) m, postbus._guarded_root(m.message_id, m.task_id) root_id
        WHERE root_id IS NOT NULL GROUP BY root_id
        ON CONFLICT (root_id) DO UPDATE SET newest = excluded.newest, positions = old.positions || excluded.positions
        RETURNING *
    )
    SELECT array_agg((root_id, newest, positions[cardinality(positions) - 499:], wanted)::postbus._loop_samples)
    INTO v_full FROM added WHERE cardinality(positions) >= wanted;
    UPDATE postbus._loop_samples SET wanted = 250, positions = array(
        SELECT p FROM (SELECT p FROM unnest(positions) p ORDER BY random() LIMIT 62) kept ORDER BY p)
    WHERE root_id = ANY (array(SELECT root_id FROM unnest(v_full)));
    RETURN QUERY SELECT * FROM unnest(v_full);
END $$;

-- The messages at these positions and their causes, the nearest first, and p_most in all.
CREATE FUNCTION postbus._ancestry(p_positions bigint[], p_most integer)
RETURNS TABLE (place bigint, id text, cause text, message_type text, agent text) LANGUAGE plpgsql STABLE
SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY WITH RECURSIVE up AS (
        SELECT position, message_id, caused_by, type, sender FROM postbus.outbox WHERE position = ANY (p_positions)
        UNION
        SELECT m.* FROM up, LATERAL (
            SELECT position, message_id, caused_by, type, sender FROM postbus.outbox
            WHERE message_id = up.caused_by OFFSET 0) m
    )
    SELECT * FROM up LIMIT p_most;
END $$;

-- Whether the tree has p_count deliveries of these types yet to run. It reads the newest deliveries and not the tree,
-- which may have any number of finished children.
CREATE FUNCTION postbus._has_piled_up(p_root_id text, p_types text[], p_count integer) RETURNS boolean
LANGUAGE plpgsql STABLE SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT message_id, task_id, type, state, after_end FROM postbus._deliveries ORDER BY id DESC LIMIT 200000) d
        WHERE CASE WHEN type = ANY (p_types) AND state <> 'dead'
            AND (SELECT * FROM postbus._guarded_root(d.message_id, d.task_id)) = p_root_id
            THEN NOT EXISTS (SELECT FROM postbus._halted(d.task_id, d.after_end))
                AND NOT EXISTS (SELECT FROM postbus._halted(p_root_id, d.after_end)) END
        OFFSET p_count - 1);
END $$;

-- Pauses a tree for a loop, if that has piled up p_count deliveries. Returns whether it did.
CREATE FUNCTION postbus._pause_loop(p_root_id text, p_types text[], p_count integer, p_finding text) RETURNS boolean
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_halt text := (SELECT halt FROM postbus._tasks WHERE task_id = p_root_id);
BEGIN
    IF NOT postbus._has_piled_up(p_root_id, p_types, p_count) THEN
        RETURN false;
    END IF;
    -- A halt that came after the count has ended the loop, and a pause would hold up its undo.
    UPDATE postbus._tasks SET loop_found = p_finding
    WHERE task_id = p_root_id AND loop_found IS NULL AND NOT may_loop AND max_messages IS NULL
        AND halt IS NOT DISTINCT FROM v_halt;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    RETURN postbus._apply_pause(p_root_id);
END $$;

-- The unfinished deliveries of a loop that no tree holds, whose messages have one of these pairs of type and sender:
-- those with no task, and those in trees that such a message began.
CREATE FUNCTION postbus._loose_in_loop(p_types text[], p_senders text[])
RETURNS SETOF postbus._deliveries LANGUAGE sql STABLE AS $$
    SELECT d.* FROM postbus._deliveries d
    WHERE d.type = ANY (p_types) AND d.state NOT IN ('dead', 'paused') AND NOT d.stopping AND (
        SELECT (m.type, m.sender) IN (SELECT * FROM unnest(p_types, p_senders)) AND (root_id = '' OR (
            SELECT (s.type, s.sender) IN (SELECT * FROM unnest(p_types, p_senders)) FROM postbus.outbox s
            WHERE s.message_id = 'postbus.start:' || root_id))
        FROM postbus.outbox m, postbus._guarded_root(d.message_id, d.task_id) root_id WHERE m.message_id = d.message_id)
$$;

-- Puts one tenant's off for a minute, and takes the running ones from their workers: a loop grows faster than dead
-- letters are made. It waits for no lock, and follows the new rows until the workers make no more. Returns whether it
-- saw any.
CREATE FUNCTION postbus._put_off_loop(p_tenant text, p_types text[], p_senders text[]) RETURNS boolean LANGUAGE plpgsql
SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_after bigint := 0;
    v_ids bigint[];
BEGIN
    FOR round IN 1..50 LOOP
        v_ids := array(SELECT id FROM postbus._loose_in_loop(p_types, p_senders)
            WHERE tenant = p_tenant AND id > v_after AND state <> 'parked'
                AND (state = 'running' OR run_at < v_now + interval '30s') ORDER BY id);
        EXIT WHEN v_ids = '{}';
        v_after := v_ids[cardinality(v_ids)];
        UPDATE postbus._deliveries SET state = CASE state WHEN 'running' THEN 'ready' ELSE state END, worker = NULL,
            token = NULL, run_at = v_now + interval '1min'
        WHERE id = ANY (array(SELECT id FROM postbus._deliveries
            WHERE id = ANY (v_ids) AND state <> 'dead' AND NOT stopping FOR NO KEY UPDATE SKIP LOCKED));
    END LOOP;
    IF v_after > 0 THEN
        PERFORM postbus._request_recheck(array(SELECT name FROM postbus._workers));
    END IF;
    RETURN v_after > 0;
END $$;

-- Makes dead letters of a batch of those, and returns how many it found. The newest go first, so that no mailbox's
-- next delivery is woken.
CREATE FUNCTION postbus._stop_loop(p_tenant text, p_types text[], p_senders text[], p_error text, p_batch integer)
RETURNS integer LANGUAGE plpgsql SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
    d postbus._deliveries;
    v_fresh bigint[];
BEGIN
    SELECT array_agg(id) AS ids, array_agg(mailbox) AS mailboxes INTO v
    FROM (SELECT * FROM postbus._loose_in_loop(p_types, p_senders) WHERE tenant = p_tenant
        ORDER BY id DESC LIMIT p_batch) batch;
    PERFORM postbus._lock_mailboxes(v.mailboxes);
    FOR d IN SELECT * FROM postbus._deliveries
        WHERE id = ANY (v.ids) AND state NOT IN ('dead', 'running') AND NOT stopping ORDER BY id DESC FOR UPDATE SKIP LOCKED
    LOOP
        d.has_clean_up := d.runs > 0;
        v_fresh := v_fresh || postbus._end_unfinished(d, 'dead', NULL, p_error, NULL);
    END LOOP;
    PERFORM postbus._notify_unclaimed(v_fresh);
    RETURN coalesce(cardinality(v.ids), 0);
END $$;
