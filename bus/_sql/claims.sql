-- Claiming: which due deliveries a worker gets. A claim only tries its locks, so it waits for nobody.

-- Takes up to p_want due deliveries: by priority, and then agent by agent in the order given. Where tenants have work,
-- they take turns across all the agents that have no limit, and for each of the others apart.
--   p_since    per agent, where to start the scan. Claimed rows leave dead index entries at its front,
--              which an old snapshot keeps from being cleaned.
--   p_limited  the agents with a limit on concurrency or rate
--   p_suspects how many deliveries with three crashes behind them may start. A worker runs one at a time,
--              so a handler that kills its process does not take its neighbours to their fifth crash.
--   p_turns    the `turns` of the caller's last claim that had any: the lane that had the last turn, for each priority
--              and limited agent. With one for all, the work of one would set the others back for ever.
CREATE FUNCTION postbus._claim(
    p_worker text, p_handles jsonb, p_token bigint, p_want integer, p_agents text[], p_since timestamptz[],
    p_limited text[], p_suspects integer, p_turns jsonb DEFAULT NULL,
    OUT claimed postbus._claimed[], OUT next_in float8, OUT turns jsonb
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_next timestamptz;
    v_budget integer := p_want + 2000;      -- rows to look at, which bounds the locks taken
    v_priority smallint := 32767;
    v_priorities smallint[] := '{0}';       -- those in use
    v_is_unusual boolean := false;
    v_lined jsonb;                          -- this and the next: see _line_up
    v_resumed jsonb;
    v_resumes_first boolean;                -- drawn by lot, as either kind could starve the other
    v_dealt smallint;                       -- the priority at which the agents with no limit have had their turns
    v_is_limited boolean;
    v_agents text[];
    v_ring text;                            -- the key in `turns`; null if tenants take none
    v_limits postbus._agents;
    v_room integer;
    target record;                          -- an agent at one priority, with its handlers that resume or the others
    v record;
BEGIN
    LOOP
        SELECT priority INTO v_priority FROM postbus._unusual WHERE priority < v_priority ORDER BY priority DESC LIMIT 1;
        EXIT WHEN NOT FOUND;
        v_is_unusual := true;
        v_priorities := array_remove(v_priorities, v_priority) || v_priority;
    END LOOP;
    IF v_is_unusual THEN
        SELECT * INTO v_next, v_lined, v_resumed FROM postbus._line_up(p_agents, v_priorities, v_now);
        v_resumes_first := random() < 0.5;
    END IF;

    FOR target IN
        SELECT a.agent, p.priority, resumes,
            (SELECT run_at FROM postbus._claimable d
             WHERE d.agent = a.agent AND d.priority = p.priority AND d.lane = 0 AND NOT resumes
                AND d.run_at >= CASE p.priority WHEN 0 THEN coalesce(p_since[place], '-infinity') ELSE '-infinity' END
                AND d.run_at <= v_now
             ORDER BY d.run_at LIMIT 1) AS first_at,
            (SELECT run_at FROM postbus._claimable d
             WHERE d.agent = a.agent AND d.priority = p.priority AND d.lane = 0
                AND d.run_at > v_now AND d.run_at < 'infinity'
             ORDER BY d.run_at LIMIT 1) AS next_at
        FROM unnest(p_agents) WITH ORDINALITY a (agent, place), unnest(v_priorities) p (priority),
            unnest(CASE WHEN v_resumed -> p.priority::text ? a.agent THEN '{t, f}' ELSE '{f}'::boolean[] END) resumes
        ORDER BY p.priority DESC, a.place, resumes <> v_resumes_first
    LOOP
        v_next := least(v_next, target.next_at);
        CONTINUE WHEN p_want = 0;
        v_is_limited := (target.agent = ANY (p_limited)) IS TRUE;
        v_agents := ARRAY[target.agent];
        v_ring := NULL;
        IF target.resumes OR v_is_limited AND v_lined -> target.priority::text ? target.agent THEN
            v_ring := concat_ws(' ', target.priority, target.resumes, target.agent);
        ELSIF NOT v_is_limited AND v_lined ? target.priority::text THEN
            CONTINUE WHEN v_dealt = target.priority;
            v_dealt := target.priority;
            v_agents := array(SELECT name FROM unnest(p_agents) name WHERE (name = ANY (p_limited)) IS NOT TRUE);
            v_ring := target.priority;
        ELSE
            CONTINUE WHEN target.first_at IS NULL;
        END IF;
        v_room := p_want;
        v_limits := NULL;
        IF v_is_limited THEN
            v := postbus._room(target.agent, target.resumes, v_now);
            v_room := least(v_room, v.room);
            v_next := least(v_next, v.again_at);
            v_limits := v.limits;
            CONTINUE WHEN v_room <= 0;
        END IF;
        v := postbus._fill_room(p_worker, p_handles, p_token, v_now, v_agents, target.priority, target.resumes, v_limits,
            v_room, CASE WHEN v_ring IS NULL THEN target.first_at END, (p_turns -> v_ring)::bigint, v_budget, p_suspects);
        claimed := claimed || v.claimed;
        p_want := p_want - coalesce(cardinality(v.claimed), 0);
        v_next := least(v_next, v.again_at);
        v_budget := v.budget;
        p_suspects := v.suspects;
        IF v.turn IS NOT NULL THEN
            turns := coalesce(turns, p_turns, '{}') || jsonb_build_object(v_ring, v.turn);
        END IF;
    END LOOP;
    next_in := extract(epoch FROM v_next - postbus._clock());
END $$;

-- Starts up to p_room deliveries of these agents at one priority. With p_first_at they are those of one agent and no
-- tenant, from that time on. Otherwise tenants take turns, after the lane `turn`.
CREATE FUNCTION postbus._fill_room(
    p_worker text, p_handles jsonb, p_token bigint, p_now timestamptz,
    p_agents text[], p_priority smallint, p_resumes boolean, p_limits postbus._agents, p_room integer,
    p_first_at timestamptz, INOUT turn bigint, INOUT budget integer, INOUT suspects integer,
    OUT claimed postbus._claimed[], OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_look integer := p_room;
    v_passed integer := 0;
    v_locked bigint[];
    v_has_more boolean;
    v_rooms jsonb;
    v_ids bigint[];
    v_parked_in integer[];
    v_crowded integer[];                    -- mailboxes to pass over, in the last look
    v_turns record;
    v record;
BEGIN
    WHILE p_room > 0 LOOP
        IF budget <= 0 THEN
            again_at := p_now;
            EXIT WHEN v_crowded IS NOT NULL;
            -- Parking a long queue takes many calls. Reading past it is far cheaper, so others need not wait.
            v_crowded := coalesce(v_parked_in, '{}');
            v_look := p_room;
        END IF;
        IF p_first_at IS NOT NULL THEN
            v_locked := array(
                SELECT id FROM postbus._claimable
                WHERE agent = p_agents[1] AND priority = p_priority AND lane = 0 AND run_at BETWEEN p_first_at AND p_now
                    AND p_handles -> p_agents[1] ?| ARRAY[type, '*'] AND (mailbox = ANY (v_crowded)) IS NOT TRUE
                ORDER BY run_at, id LIMIT v_look FOR UPDATE SKIP LOCKED);
            v_has_more := cardinality(v_locked) = v_look;
        ELSE
            v_turns := postbus._take_turns(p_agents, p_priority, p_resumes, p_handles, v_look, v_crowded, p_limits,
                (v_look - 1) / p_room + 1, p_now, turn);
            v_locked := coalesce(v_turns.ids, '{}');
            v_has_more := v_turns.has_more;
            v_rooms := v_turns.rooms;
            v_passed := v_passed + v_turns.passed;
            turn := v_turns.turn;
            again_at := least(again_at, v_turns.again_at);
        END IF;
        budget := budget - cardinality(v_locked);
        v_ids := '{}';

        IF cardinality(v_locked) > 0 THEN
            v := postbus._admit(v_locked, p_now);
            again_at := least(again_at, v.again_at);
            v_parked_in := coalesce(v.parked_in, v_parked_in);
            v_has_more := v_has_more AND NOT v.has_missed_mail;
            v_ids := CASE WHEN v_rooms IS NULL THEN v.ids ELSE postbus._within_rooms(v.ids, v_rooms) END;
            IF p_first_at IS NULL THEN
                IF cardinality(v_ids) >= p_room THEN
                    turn := v_turns.lanes[array_position(v_locked, v_ids[p_room])];
                END IF;
                IF cardinality(v.ids) < cardinality(v_locked) AND NOT v.has_missed_mail THEN
                    SELECT c.budget, least(_fill_room.again_at, c.again_at) INTO budget, again_at FROM postbus._clear_lanes(
                        v_locked, v_turns.agents, v_turns.lanes, v.ids, p_priority, p_handles, p_now, budget) c;
                END IF;
            END IF;
            v_ids := v_ids[:p_room];
            IF v.has_suspects THEN
                WITH crashed AS (
                    SELECT id FROM postbus._deliveries WHERE id = ANY (v_ids) AND crashes >= 3
                ), put_off AS (
                    UPDATE postbus._deliveries SET run_at = p_now + interval '250ms'
                    WHERE id = ANY (array(SELECT id FROM crashed ORDER BY id OFFSET suspects)) RETURNING id
                )
                SELECT array(SELECT unnest(v_ids) EXCEPT SELECT id FROM put_off),
                    greatest(suspects - (SELECT count(*) FROM crashed), 0)
                INTO v_ids, suspects;
                again_at := least(again_at, p_now + interval '250ms');
            END IF;
        END IF;

        IF cardinality(v_ids) > 0 THEN
            claimed := claimed || array(SELECT c FROM postbus._start_runs(v_ids, true, p_worker, p_token, p_now) c);
            p_room := p_room - cardinality(v_ids);
            IF p_limits.name IS NOT NULL THEN
                PERFORM postbus._count_starts(p_limits, v_ids, p_now);
            END IF;
        END IF;
        EXIT WHEN NOT v_has_more;
        IF v_passed >= 200 THEN             -- a crowd of tenants at their limits is passed a part at a time
            again_at := least(again_at, p_now + interval '50ms');
            EXIT;
        END IF;
        -- Where rows were parked or lost, look further ahead, to get past a long queue for one key.
        v_look := CASE WHEN cardinality(v_ids) >= greatest(cardinality(v_locked), 1) THEN p_room
            ELSE least(v_look * 4, greatest(budget, 100)) END;
    END LOOP;
END $$;

-- Those of the locked deliveries that their tasks and mailboxes let start, in the same order. It takes the mailboxes'
-- locks, and parks the rows that are behind a head.
CREATE FUNCTION postbus._admit(
    p_locked bigint[], p_now timestamptz,
    OUT ids bigint[], OUT parked_in integer[], OUT has_suspects boolean, OUT has_missed_mail boolean,
    OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_task_ids text[];
    v_agents text[];                        -- those of the rows that have yet to take their mailboxes
    v_agent text;
    v_is_contested boolean;                 -- some row is not alone in its mailbox
    v_behind bigint[];
    v record;
BEGIN
    SELECT coalesce(array_agg(id) FILTER (WHERE won), '{}'), array_agg(task_id) FILTER (WHERE task_id IS NOT NULL),
        array_agg(DISTINCT agent) FILTER (WHERE won AND mailbox IS NOT NULL AND NOT held), bool_or(crashes >= 3)
    INTO ids, v_task_ids, v_agents, has_suspects FROM (
        SELECT * FROM unnest(p_locked) given (id), LATERAL (
            SELECT agent, mailbox, held, crashes, task_id,
                mailbox IS NULL OR pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), mailbox) AS won
            FROM postbus._deliveries d WHERE d.id = given.id OFFSET 0) d OFFSET 0) tried;
    IF cardinality(ids) < cardinality(p_locked) THEN
        again_at := p_now + interval '5ms';
    END IF;
    IF v_task_ids IS NOT NULL THEN
        p_locked := ids;
        ids := postbus._drop_halted(ids, v_task_ids, p_now);
        IF cardinality(ids) < cardinality(p_locked) THEN
            again_at := p_now;
        END IF;
    END IF;
    has_missed_mail := false;
    IF v_agents IS NULL THEN
        RETURN;
    END IF;

    FOREACH v_agent IN ARRAY v_agents LOOP
        CONTINUE WHEN NOT EXISTS (SELECT FROM postbus._missed_mail(v_agent));
        CONTINUE WHEN postbus._catch_up(v_agent);
        ids := array(SELECT id FROM unnest(ids) given (id)
            WHERE (SELECT agent FROM postbus._deliveries d WHERE d.id = given.id) <> v_agent);
        has_missed_mail := true;
        again_at := least(again_at, p_now + interval '10ms');
    END LOOP;

    -- A new statement has a new snapshot, taken with the mailbox locks held.
    SELECT true INTO v_is_contested FROM postbus._deliveries d
    WHERE id = ANY (ids) AND mailbox + 0 IS NOT NULL AND NOT held AND (
        EXISTS (SELECT FROM postbus._mailbox_queue(d.agent, d.tenant, d.key) OFFSET 1)
        OR (SELECT held FROM postbus._deliveries h
            WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND held))
    LIMIT 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT coalesce(array_agg(id) FILTER (WHERE is_head), '{}'), array_agg(id) FILTER (WHERE NOT is_head)
    INTO ids, v_behind FROM unnest(ids) given (id), LATERAL (
        SELECT mailbox IS NULL OR held
            OR d.id = (SELECT h.id FROM postbus._mailbox_head(d.agent, d.tenant, d.key, p_now) h) AS is_head
        FROM postbus._deliveries d WHERE d.id = given.id OFFSET 0) rows;
    IF v_behind IS NULL THEN
        RETURN;
    END IF;
    WITH parked AS (
        UPDATE postbus._deliveries SET state = 'parked' WHERE id = ANY (v_behind)
        RETURNING agent, tenant, key, mailbox, task_id
    ), held_up AS (                         -- for _wake_idle_waiters
        INSERT INTO postbus._stall_checks (task_id)
        SELECT task_id FROM (SELECT DISTINCT agent, tenant, key, task_id FROM parked WHERE task_id IS NOT NULL) p
        WHERE (SELECT h.state = 'dead' AND h.task_id = p.task_id FROM postbus._deliveries h
            WHERE h.agent = p.agent AND h.tenant = p.tenant AND h.key = p.key AND h.held)
    )
    SELECT array_agg(agent) AS agents, array_agg(tenant) AS tenants, array_agg(key) AS keys,
        array_agg(mailbox) AS mailboxes
    INTO v FROM (SELECT DISTINCT agent, tenant, key, mailbox FROM parked) p;
    parked_in := v.mailboxes;
    -- A late commit can put a parked row at the head, with no ready row left to wake it.
    v_behind := postbus._wake_heads(v.agents, v.tenants, v.keys);
    IF v_behind IS NOT NULL THEN
        PERFORM postbus._notify_unclaimed(v_behind);
        again_at := p_now;
    END IF;
END $$;

-- Makes deliveries a worker's own. The caller has locked their rows and mailboxes. Unless it has checked that they may
-- start, only those are taken that may simply start: see _lock_due.
CREATE FUNCTION postbus._start_runs(
    p_ids bigint[], p_are_checked boolean, p_worker text, p_token bigint, p_now timestamptz
) RETURNS SETOF postbus._claimed LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY WITH taken AS (
        UPDATE postbus._deliveries d SET state = 'running', worker = p_worker, token = p_token # id,
            held = mailbox IS NOT NULL, stale = false, runs = runs + 1, started_at = p_now
        WHERE id = ANY (p_ids)
            AND (p_are_checked OR crashes < 3 AND (mailbox IS NULL AND task_id IS NULL
                OR EXISTS (SELECT FROM postbus._may_start(ROW(d.*)::postbus._deliveries, p_now))))
        RETURNING *
    )
    SELECT c.* FROM taken d, postbus._claim_row(ROW(d.*)::postbus._deliveries) c;
END $$;

-- What a worker is told of a delivery that it has claimed, given its message and its mailbox's state.
CREATE FUNCTION postbus._as_claimed(
    d postbus._deliveries, topic text, key text, sender text, depth integer, trace text, payload text,
    untyped boolean, unchecked text, ordinal bigint, state text
) RETURNS SETOF postbus._claimed LANGUAGE sql IMMUTABLE AS $$
    SELECT d.id, d.token, d.mailbox, d.agent, d.key, d.type, d.message_id, d.task_id, d.attempts, d.runs, d.crashes,
        d.priority, d.wants_reply, d.after_end, topic, coalesce(key, d.key), sender, coalesce(depth, 0),
        CASE WHEN octet_length(payload) <= 4096 THEN payload END,
        ordinal, CASE WHEN octet_length(state) <= 4096 THEN state END, octet_length(state) > 4096,
        d.run_at, trace, untyped, unchecked, d.stopping, d.tenant, NULL::postbus._commit_notes
$$;

-- Looks up what _as_claimed needs. The planner inlines both in their callers' statements.
CREATE FUNCTION postbus._claim_row(d postbus._deliveries) RETURNS SETOF postbus._claimed LANGUAGE sql STABLE AS $$
    SELECT c.* FROM (SELECT) one LEFT JOIN LATERAL (
        SELECT topic, key, sender, depth, trace, payload, untyped, unchecked FROM postbus.outbox
        WHERE message_id = d.message_id OFFSET 0
    ) m ON true LEFT JOIN LATERAL (
        SELECT ordinal, state FROM postbus._states
        WHERE d.mailbox IS NOT NULL AND agent = d.agent AND tenant = d.tenant AND key = d.key OFFSET 0
    ) s ON true,
        postbus._as_claimed(d, m.topic, m.key, m.sender, m.depth, m.trace, m.payload, m.untyped, m.unchecked,
            s.ordinal, s.state) c
$$;
