-- Committing finished handlers. As in publishing, one alone has a function of its own, and a change to either
-- belongs in the other too.

-- With p_keeps_messages it only counts them, and the caller must store them if the run is accepted.
CREATE FUNCTION postbus._finish_one(
    one postbus._done, p_keeps_messages boolean, OUT accepted bigint[], OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_dead_end boolean;
    m postbus._message;
    ended record;
    d postbus._deliveries;
BEGIN
    DELETE FROM postbus._deliveries g WHERE id = one.id AND token = one.token AND NOT stale
        AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.aftermath)))
    RETURNING message_id, task_id, agent, key, attempts, started_at, worker, wants_reply,
        mailbox IS NOT NULL AND EXISTS (
            SELECT FROM postbus._deliveries WHERE mailbox = g.mailbox AND state = 'parked' OFFSET 0) AS has_parked
    INTO ended;
    IF NOT FOUND THEN
        -- What is ours but was refused goes back, to run on the new state or to be withdrawn.
        FOR d IN SELECT * FROM postbus._deliveries WHERE id = one.id AND token = one.token FOR UPDATE LOOP
            fresh := postbus._set_back(d, 'release', 0, NULL, NULL);
        END LOOP;
        RETURN;
    END IF;
    accepted := ARRAY[one.id];
    INSERT INTO postbus.inbox (
        delivery_id, started_at, handled_at, turn, attempts, message_id, agent, key, task_id, worker,
        reply, reply_type, reply_dropped)
    VALUES (one.id, ended.started_at, v_now, one.turn, ended.attempts + 1, ended.message_id, ended.agent,
        ended.key, ended.task_id, ended.worker, one.reply, one.reply_type, one.reply_dropped);
    IF one.turn IS NOT NULL THEN
        INSERT INTO postbus._states AS old (updated_at, turn, agent, key, state)
        VALUES (v_now, one.turn, ended.agent, ended.key, one.state)
        ON CONFLICT (agent, key) DO UPDATE SET turn = excluded.turn, state = coalesce(excluded.state, old.state),
            updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END;
    END IF;
    IF ended.has_parked THEN
        fresh := postbus._wake_heads(ARRAY[ended.agent], ARRAY[ended.key]);
    END IF;
    IF cardinality(one.messages) > 0 AND NOT p_keeps_messages THEN
        fresh := fresh || postbus._relay(one.messages, false);
    END IF;
    IF ended.wants_reply THEN
        PERFORM postbus._announce_answers(ARRAY[ended.message_id]);
    END IF;
    IF ended.task_id IS NOT NULL OR one.tokens IS NOT NULL OR one.cost IS NOT NULL THEN
        FOREACH m IN ARRAY coalesce(one.messages, '{}') LOOP
            v_dead_end := (m.task_id = ended.task_id) IS NOT TRUE;
            EXIT WHEN NOT v_dead_end;
        END LOOP;
        paused := postbus._apply_effects(ARRAY[(ended.task_id, ended.agent, one.outcome, one.result,
            cardinality(one.messages), one.tokens, one.cost, v_dead_end IS NOT FALSE)::postbus._task_effect]);
    END IF;
END $$;

-- Commits finished handlers: inbox row, state, outgoing messages and task outcome together. The caller
-- holds the mailboxes' locks.
CREATE OR REPLACE FUNCTION postbus._finish(
    p_done postbus._done[], OUT accepted bigint[], OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_ids bigint[];
    v_tokens bigint[];
    v_messages postbus._message[];
    v_agents text[];                        -- with v_keys, the mailboxes that may have a row to wake
    v_keys text[];
    v_requests text[];
    v_effects postbus._task_effect[];
    v_alone record;
    d postbus._deliveries;
BEGIN
    IF cardinality(p_done) = 1 THEN
        v_alone := postbus._finish_one(p_done[1], false);
        accepted := v_alone.accepted;
        fresh := v_alone.fresh;
        paused := v_alone.paused;
        RETURN;
    END IF;
    -- "= ANY", not a join: with statistics from an empty table, a join reads the whole backlog.
    SELECT array_agg(id), array_agg(token) INTO v_ids, v_tokens FROM unnest(p_done);
    WITH done AS (
        DELETE FROM postbus._deliveries g USING unnest(p_done) p
        WHERE g.id = ANY (v_ids) AND g.token = p.token AND NOT stale
            AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.aftermath)))
        RETURNING p.*, message_id, task_id, agent, key, attempts, started_at, worker, wants_reply,
            g.mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._parked(g.mailbox)) AS has_parked
    ), logged AS (
        INSERT INTO postbus.inbox (
            delivery_id, started_at, handled_at, turn, attempts, message_id, agent, key, task_id, worker,
            reply, reply_type, reply_dropped)
        SELECT id, started_at, v_now, turn, attempts + 1, message_id, agent, key, task_id, worker,
            reply, reply_type, reply_dropped
        FROM done
    ), saved AS (
        INSERT INTO postbus._states AS old (updated_at, turn, agent, key, state)
        SELECT v_now, turn, agent, key, state FROM done WHERE turn IS NOT NULL
        ON CONFLICT (agent, key) DO UPDATE SET turn = excluded.turn, state = coalesce(excluded.state, old.state),
            updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END
    )
    SELECT array_agg(id), array(SELECT unnest(messages) FROM done WHERE messages IS NOT NULL),
        array_agg(agent) FILTER (WHERE has_parked), array_agg(key) FILTER (WHERE has_parked),
        array_agg(message_id) FILTER (WHERE wants_reply),
        array_agg(ROW(task_id, agent, outcome, result, cardinality(messages), tokens, cost, NOT EXISTS (
            SELECT FROM unnest(messages) o WHERE o.task_id = done.task_id))::postbus._task_effect
        ) FILTER (WHERE task_id IS NOT NULL OR tokens IS NOT NULL OR cost IS NOT NULL)
    INTO accepted, v_messages, v_agents, v_keys, v_requests, v_effects FROM done;

    IF v_agents IS NOT NULL THEN
        fresh := postbus._wake_heads(v_agents, v_keys);
    END IF;
    IF cardinality(v_messages) > 0 THEN
        fresh := fresh || postbus._relay(v_messages, false);
    END IF;
    IF v_requests IS NOT NULL THEN
        PERFORM postbus._announce_answers(v_requests);
    END IF;
    -- What is ours but was refused goes back, to run on the new state or to be withdrawn.
    IF cardinality(accepted) IS DISTINCT FROM cardinality(v_ids) THEN
        FOR d IN SELECT * FROM postbus._deliveries WHERE id = ANY (v_ids) AND token = ANY (v_tokens) FOR UPDATE LOOP
            fresh := fresh || postbus._set_back(d, 'release', 0, NULL, NULL);
        END LOOP;
    END IF;
    IF v_effects IS NOT NULL THEN
        paused := postbus._apply_effects(v_effects);
    END IF;
END $$;

-- As _finish, for runs that leave nothing but an inbox row: they have no mailbox, task, reply or messages. The ids and
-- tokens are all that a worker need send of them.
CREATE FUNCTION postbus._finish_plain(p_worker text, p_ids bigint[], p_tokens bigint[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '200ms' SET enable_nestloop = off AS $$
DECLARE
    v_now timestamptz := postbus._now();
BEGIN
    -- By this lock an eviction finds the transaction, should it be left open.
    PERFORM pg_advisory_xact_lock_shared(hashtext('postbus.worker'), hashtext(p_worker));
    WITH done AS (
        DELETE FROM postbus._deliveries USING unnest(p_tokens) p (ours) WHERE id = ANY (p_ids) AND token = ours
        RETURNING id, started_at, attempts, message_id, agent, key, worker
    )
    INSERT INTO postbus.inbox (delivery_id, started_at, handled_at, attempts, message_id, agent, key, worker)
    SELECT id, started_at, v_now, attempts + 1, message_id, agent, key, worker FROM done;
END $$;
