-- A worker's one call: commit all that its handlers finished, and claim new work.

-- It gives up on a lock early. The worker then commits each item alone, so that one that is blocked,
-- say by a caller's open transaction, holds up no other.
CREATE FUNCTION postbus._turn(
    p_worker text, p_epoch integer, p_steps postbus._step_write[], p_done postbus._done[], p_undone postbus._undone[],
    p_token bigint, p_want integer, p_agents text[], p_since timestamptz[], p_limited text[], p_suspects integer,
    OUT claimed postbus._claimed[], OUT next_in float8, OUT refused bigint[], OUT waits postbus._step_state[],
    OUT paused text[]
) LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
DECLARE
    v_handles jsonb;
    v_fresh bigint[];
    v_stored record;
    v_finished record;
    v_claim record;
    u postbus._undone;
    d postbus._deliveries;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE EXCEPTION USING ERRCODE = 'PB003', MESSAGE = 'Postbus needs READ COMMITTED. Run: '
            'ALTER ROLE CURRENT_USER SET default_transaction_isolation = ''read committed''';
    END IF;
    IF current_setting('transaction_read_only')::boolean THEN
        PERFORM postbus._require_primary();
    END IF;
    -- Eviction and _resync take this lock alone. An advisory lock writes nothing, so an idle turn is free.
    PERFORM pg_advisory_xact_lock_shared(hashtext('postbus.worker'), hashtext(p_worker));
    SELECT handles INTO v_handles FROM postbus._workers WHERE name = p_worker AND epoch = coalesce(p_epoch, epoch);
    IF NOT FOUND THEN
        RAISE EXCEPTION USING ERRCODE = 'PB002', MESSAGE = 'This worker was evicted, or has reconnected since.';
    END IF;

    IF cardinality(p_done) = 1 AND p_undone IS NULL THEN
        PERFORM pg_advisory_xact_lock(hashtext('postbus.mailbox'), p_done[1].mailbox);
    ELSIF p_done IS NOT NULL OR p_undone IS NOT NULL THEN
        PERFORM postbus._lock_mailboxes(array(
            SELECT mailbox FROM unnest(p_done) UNION ALL SELECT mailbox FROM unnest(p_undone)));
    END IF;
    IF p_steps IS NOT NULL THEN
        v_stored := postbus._store_steps(p_steps);
        refused := v_stored.refused;
        waits := v_stored.waits;
        v_fresh := v_stored.fresh;
        paused := v_stored.paused;
    END IF;
    FOREACH u IN ARRAY coalesce(p_undone, '{}') LOOP
        SELECT * INTO d FROM postbus._deliveries WHERE id = u.id AND token = u.token FOR UPDATE;
        CONTINUE WHEN NOT FOUND;
        v_fresh := v_fresh || postbus._set_back(d, u.kind, u.delay, u.error, u.traceback);
        IF u.tokens IS NOT NULL OR u.cost IS NOT NULL THEN
            paused := paused
                || postbus._charge(ARRAY[d.task_id], ARRAY[d.agent], ARRAY[0], ARRAY[u.tokens], ARRAY[u.cost]);
        END IF;
    END LOOP;
    IF p_done IS NOT NULL THEN
        v_finished := postbus._finish(p_done);
        v_fresh := v_fresh || v_finished.fresh;
        paused := paused || v_finished.paused;
    END IF;
    IF p_want > 0 THEN
        v_claim := postbus._claim(p_worker, v_handles, p_token, p_want, p_agents, p_since, p_limited, p_suspects);
        claimed := v_claim.claimed;
        next_in := v_claim.next_in;
    END IF;
    IF v_fresh IS NOT NULL AND v_fresh IS DISTINCT FROM ARRAY[claimed[1].id] THEN
        PERFORM postbus._announce(v_fresh);
    END IF;
END $$;
