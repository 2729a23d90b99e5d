-- A worker's one call: commit all that its handlers finished, and claim new work. It takes the place of _turn,
-- which stays for workers of the earlier release.

-- A function, so that a statement pays to start this search only when it needs it.
CREATE FUNCTION postbus._is_head(p_id bigint, p_agent text, p_key text, p_now timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._head(p_agent, p_key, p_now) WHERE id = p_id);
END $$;

-- It gives up on a lock early. The worker then commits each item alone, so that one that is blocked,
-- say by a caller's open transaction, holds up no other.
--   p_after  per agent, the last id already claimed among the rows that are due at p_since
-- The other arguments of the claim are those of _claim.
CREATE FUNCTION postbus._take_turn(
    p_worker text, p_epoch integer, p_steps postbus._step_write[], p_done postbus._done[], p_undone postbus._undone[],
    p_token bigint, p_want integer, p_agents text[], p_since timestamptz[], p_after bigint[], p_limited text[],
    p_suspects integer
) RETURNS SETOF postbus._turn_row LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
DECLARE
    v_handles jsonb;
    v_now timestamptz;
    v_fresh bigint[];
    v_ids bigint[];                         -- null for a row whose mailbox is locked
    v_taken integer;
    v_needs_more boolean;
    v_called boolean;                       -- an assignment calls a function at less cost than PERFORM
    v_stored record;
    v_finished record;
    v_claim record;
    notes postbus._turn_notes;
    last postbus._turn_row;
    sent postbus._message;
    v_is_hop boolean;
    handed postbus._turn_row;
    u postbus._undone;
    lost postbus._deliveries;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE EXCEPTION USING ERRCODE = 'PB003', MESSAGE = 'Postbus needs READ COMMITTED. Run: '
            'ALTER ROLE CURRENT_USER SET default_transaction_isolation = ''read committed''';
    ELSIF current_setting('transaction_read_only') = 'on' THEN
        PERFORM postbus._require_primary();
    END IF;
    -- Eviction and _resync take this lock alone. An advisory lock writes nothing, so an idle turn is free.
    v_called := pg_advisory_xact_lock_shared(hashtext('postbus.worker'), hashtext(p_worker)) IS NULL;
    SELECT handles INTO v_handles FROM postbus._workers WHERE name = p_worker AND epoch = coalesce(p_epoch, epoch);
    IF NOT FOUND THEN
        RAISE EXCEPTION USING ERRCODE = 'PB002', MESSAGE = 'This worker was evicted, or has reconnected since.';
    END IF;

    IF cardinality(p_done) = 1 AND p_undone IS NULL AND p_steps IS NULL THEN
        v_called := pg_advisory_xact_lock(hashtext('postbus.mailbox'), p_done[1].mailbox) IS NULL;
        sent := p_done[1].messages[1];
        v_is_hop := cardinality(p_done[1].messages) = 1 AND p_want > 0 AND p_since IS NULL
            AND coalesce(cardinality(p_limited), 0) = 0 AND sent.delay IS NULL AND coalesce(sent.priority, 0) = 0
            AND sent.dropped IS NULL AND NOT postbus._opens_task(sent.message_id, sent.task_id, sent.sender);
        v_finished := postbus._finish_one(p_done[1], v_is_hop);
        v_fresh := v_finished.fresh;
        notes.paused := v_finished.paused;
        IF v_is_hop AND v_finished.accepted IS NOT NULL THEN
            handed := postbus._hand_off(sent, p_worker, v_handles, p_token, p_agents);
            IF handed.id IS NULL THEN
                v_fresh := v_fresh || postbus._relay_one(sent, false);
            ELSE
                RETURN NEXT handed;
                p_want := 0;
            END IF;
        END IF;
    ELSIF num_nonnulls(p_done, p_undone, p_steps) > 0 THEN
        IF p_done IS NOT NULL OR p_undone IS NOT NULL THEN
            PERFORM postbus._lock_mailboxes(array(
                SELECT mailbox FROM unnest(p_done) UNION ALL SELECT mailbox FROM unnest(p_undone)));
        END IF;
        IF p_steps IS NOT NULL THEN
            v_stored := postbus._store_steps(p_steps);
            v_fresh := v_stored.fresh;
            notes := (NULL, v_stored.refused, v_stored.waits, v_stored.paused, NULL)::postbus._turn_notes;
        END IF;
        FOREACH u IN ARRAY coalesce(p_undone, '{}') LOOP
            SELECT * INTO lost FROM postbus._deliveries WHERE id = u.id AND token = u.token FOR UPDATE;
            CONTINUE WHEN NOT FOUND;
            v_fresh := v_fresh || postbus._set_back(lost, u.kind, u.delay, u.error, u.traceback);
            IF u.tokens IS NOT NULL OR u.cost IS NOT NULL THEN
                notes.paused := notes.paused
                    || postbus._charge(ARRAY[lost.task_id], ARRAY[lost.agent], ARRAY[0], ARRAY[u.tokens], ARRAY[u.cost]);
            END IF;
        END LOOP;
        IF p_done IS NOT NULL THEN
            v_finished := postbus._finish(p_done);
            v_fresh := v_fresh || v_finished.fresh;
            notes.paused := notes.paused || v_finished.paused;
        END IF;
    END IF;

    -- Most deliveries may simply start, and two statements claim those. _claim deals with the rest: priorities, limits,
    -- timers, halted tasks, repeated crashes, and rows that are not the head of their mailbox.
    IF p_want > 0 THEN
        v_now := postbus._now();
        SELECT true INTO v_needs_more FROM postbus._deliveries
        WHERE priority <> 0 AND state IN ('ready', 'waiting') ORDER BY priority;
        IF FOUND OR cardinality(p_limited) > 0 THEN
            v_needs_more := true;
        ELSE
            v_ids := array(
                SELECT CASE WHEN mailbox IS NULL OR pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), mailbox)
                    THEN id END
                FROM unnest(p_agents) WITH ORDINALITY a (name, place), LATERAL (
                    SELECT id, mailbox FROM postbus._deliveries
                    WHERE agent = a.name AND priority = 0 AND state IN ('ready', 'waiting') AND run_at <= v_now
                        AND (run_at, id) > (coalesce(p_since[place], '-infinity'), coalesce(p_after[place], 0))
                        AND (v_handles -> a.name ? type OR v_handles -> a.name ? '*')
                    ORDER BY run_at, id LIMIT p_want FOR UPDATE SKIP LOCKED) due
                LIMIT p_want);
            IF cardinality(v_ids) > 0 THEN
                -- A new statement has a new snapshot, taken with the mailbox locks held.
                RETURN QUERY WITH d AS (
                    UPDATE postbus._deliveries d SET state = 'running', worker = p_worker, token = p_token # id,
                        held = mailbox IS NOT NULL, stale = false, runs = runs + 1, started_at = v_now
                    WHERE id = ANY (v_ids) AND crashes < 3
                        AND (task_id IS NULL OR NOT EXISTS (
                            SELECT FROM postbus._tasks t
                            WHERE t.task_id = d.task_id AND postbus._bars_claims(t, v_now) OFFSET 0))
                        AND (mailbox IS NULL OR held OR NOT EXISTS (
                            SELECT FROM postbus._deliveries h WHERE h.agent = d.agent AND h.key = d.key AND h.held OFFSET 0
                        ) AND (
                            SELECT other.id > d.id AND postbus._is_head(d.id, d.agent, d.key, v_now)
                            FROM postbus._deliveries other
                            WHERE other.agent = d.agent AND other.key = d.key AND other.id <> d.id
                                AND other.mailbox IS NOT NULL AND NOT other.held AND other.state IN ('ready', 'parked')
                            ORDER BY other.due_at NULLS FIRST, other.id LIMIT 1
                        ) IS NOT FALSE)
                    RETURNING id, token, mailbox, agent, key, type, message_id, task_id, attempts, runs, crashes,
                        priority, wants_reply, aftermath, run_at
                )
                SELECT d.id, d.token, d.mailbox, d.agent, d.key, d.type, d.message_id, d.task_id, d.attempts, d.runs,
                    d.crashes, d.priority, d.wants_reply, d.aftermath, m.topic, m.key, m.sender, m.depth,
                    CASE WHEN octet_length(m.payload) <= 4096 THEN m.payload END,
                    s.turn, CASE WHEN octet_length(s.state) <= 4096 THEN s.state END, octet_length(s.state) > 4096,
                    d.run_at, m.trace, NULL::postbus._turn_notes
                FROM d LEFT JOIN LATERAL (
                    SELECT topic, key, sender, depth, trace, payload FROM postbus.outbox
                    WHERE message_id = d.message_id OFFSET 0
                ) m ON true LEFT JOIN LATERAL (
                    SELECT turn, state FROM postbus._states
                    WHERE d.mailbox IS NOT NULL AND agent = d.agent AND key = d.key OFFSET 0
                ) s ON true;
                GET DIAGNOSTICS v_taken = ROW_COUNT;
                p_want := p_want - v_taken;
                v_needs_more := v_taken < cardinality(v_ids);
            END IF;
            IF p_want = 0 THEN
                notes.swept_at := v_now;
            ELSIF v_needs_more IS NOT TRUE THEN
                -- A worker looks again within a second, so a later timer need not be found yet.
                SELECT true INTO v_needs_more FROM postbus._deliveries
                WHERE agent = ANY (p_agents) AND priority = 0 AND state IN ('ready', 'waiting')
                    AND run_at > v_now AND run_at < v_now + interval '2s'
                ORDER BY agent, priority, run_at;
            END IF;
        END IF;
        IF v_needs_more THEN
            v_claim := postbus._claim(p_worker, v_handles, p_token, p_want, p_agents, p_since, p_limited, p_suspects);
            notes.next_in := v_claim.next_in;
            IF v_claim.claimed IS NOT NULL THEN
                RETURN QUERY SELECT *, NULL::postbus._turn_notes FROM unnest(v_claim.claimed);
            END IF;
            v_ids := ARRAY[v_claim.claimed[1].id];
        END IF;
    END IF;
    IF v_fresh IS NOT NULL AND v_fresh IS DISTINCT FROM v_ids THEN
        PERFORM postbus._announce(v_fresh);
    END IF;
    last.notes := notes;
    RETURN NEXT last;
END $$;
