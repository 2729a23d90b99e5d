-- Claiming.

-- A payload or state past 4 kB is left out and fetched after the commit. A frozen client that has not
-- read its answer would otherwise keep the transaction, and its locks, open.
CREATE TYPE postbus._claimed AS (
    id bigint, token bigint, mailbox integer, agent text, key text, type text, message_id text, task_id text,
    attempts integer, runs integer, crashes smallint, priority smallint, wants_reply boolean, aftermath boolean,
    topic text, message_key text, sender text, depth integer, payload text,
    turn bigint, state text, state_is_large boolean, run_at timestamptz, trace text
);

-- How many more handlers of a limited agent may start now, and when to look again if none may.
CREATE FUNCTION postbus._room(p_agent text, p_now timestamptz, OUT room integer, OUT again_at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    a postbus._agents;
    v record;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('postbus.limit'), hashtext(p_agent)) THEN
        SELECT 0, p_now + interval '10ms' INTO room, again_at;
        RETURN;
    END IF;
    SELECT * INTO a FROM postbus._agents WHERE name = p_agent;
    IF a.concurrency IS NOT NULL THEN
        SELECT a.concurrency - count(*) INTO room FROM postbus._deliveries WHERE agent = p_agent AND state = 'running';
    END IF;
    IF a.rate_count IS NOT NULL THEN
        DELETE FROM postbus._starts WHERE agent = p_agent AND at <= p_now - a.rate_period;
        SELECT coalesce(sum(count), 0) AS used, coalesce(min(at), p_now) AS oldest INTO v
        FROM postbus._starts WHERE agent = p_agent;
        room := least(room, a.rate_count - v.used);
        again_at := v.oldest + a.rate_period;
    END IF;
END $$;

-- Withdraws or pauses those of the locked deliveries whose task is halted. Returns the rest.
CREATE FUNCTION postbus._drop_halted(p_ids bigint[], p_task_ids text[], p_now timestamptz) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    t record;
    v record;
BEGIN
    FOR t IN SELECT task_id, outcome, postbus._is_paused(h) AS is_paused FROM postbus._tasks h
        WHERE task_id = ANY (p_task_ids) AND CASE WHEN outcome IS NULL THEN postbus._is_paused(h) OR deadline <= p_now
            ELSE outcome IN ('cancelled', 'timed_out') END
        FOR SHARE
    LOOP
        SELECT array_agg(id) AS ids, array_agg(agent) AS agents, array_agg(key) AS keys INTO v
        FROM postbus._deliveries
        WHERE id = ANY (p_ids) AND task_id || '' = t.task_id AND (t.outcome IS DISTINCT FROM 'timed_out' OR NOT aftermath);
        IF t.is_paused THEN
            UPDATE postbus._deliveries SET state = 'paused' WHERE id = ANY (v.ids);
            PERFORM postbus._announce(postbus._wake_heads(v.agents, v.keys));
        ELSIF t.outcome IS NULL THEN
            -- Past its deadline, and the sweeper is about to time it out.
            UPDATE postbus._deliveries SET run_at = p_now + interval '100ms' WHERE id = ANY (v.ids);
        ELSE
            PERFORM postbus._withdraw(v.ids, t.outcome);
        END IF;
        p_ids := array(SELECT id FROM unnest(p_ids) id WHERE id <> ALL (coalesce(v.ids, '{}')));
    END LOOP;
    RETURN p_ids;
END $$;

-- Claims up to p_want due deliveries, taking the agents in the order given.
--   p_since    per agent, where to start the scan. Claimed rows leave dead index entries at its front,
--              which an old snapshot keeps from being cleaned.
--   p_limited  the agents with a limit on concurrency or rate
--   p_suspects how many deliveries with three crashes behind them may start. A worker runs one at a time,
--              so a handler that kills its process does not take its neighbours to their fifth crash.
CREATE FUNCTION postbus._claim(
    p_worker text, p_handles jsonb, p_token bigint, p_want integer, p_agents text[], p_since timestamptz[],
    p_limited text[], p_suspects integer, OUT claimed postbus._claimed[], OUT next_in float8
) LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._now();
    v_next timestamptz;
    v_budget integer := p_want + 2000;      -- rows to look at, which bounds the locks taken
    v_types jsonb;
    v_room integer;
    v_look integer;
    v_ids bigint[];
    v_behind bigint[];
    v_keys text[];
    v_crowded text[];                       -- keys to pass over, in a lane's last look
    v_contested boolean;                    -- some row is not alone in its mailbox
    v_batch postbus._claimed[];
    v_priority smallint := 32767;
    v_priorities smallint[] := '{0}';       -- those in use
    lane record;
    limits record;
    due record;
BEGIN
    LOOP
        SELECT priority INTO v_priority FROM postbus._deliveries
        WHERE priority < v_priority AND priority <> 0 AND state IN ('ready', 'waiting') ORDER BY priority DESC LIMIT 1;
        EXIT WHEN NOT FOUND;
        v_priorities := v_priorities || v_priority;
    END LOOP;

    FOR lane IN
        SELECT a.agent, p.priority,
            (SELECT run_at FROM postbus._deliveries d
             WHERE d.agent = a.agent AND d.priority = p.priority AND d.state IN ('ready', 'waiting')
                AND d.run_at >= CASE p.priority WHEN 0 THEN coalesce(p_since[place], '-infinity') ELSE '-infinity' END
                AND d.run_at <= v_now
             ORDER BY d.run_at LIMIT 1) AS first_at,
            (SELECT run_at FROM postbus._deliveries d
             WHERE d.agent = a.agent AND d.priority = p.priority AND d.state IN ('ready', 'waiting')
                AND d.run_at > v_now AND d.run_at < 'infinity'
             ORDER BY d.run_at LIMIT 1) AS next_at
        FROM unnest(p_agents) WITH ORDINALITY a (agent, place), unnest(v_priorities) p (priority)
        ORDER BY p.priority DESC, a.place
    LOOP
        v_next := least(v_next, lane.next_at);
        CONTINUE WHEN lane.first_at IS NULL;
        v_types := p_handles -> lane.agent;
        v_room := p_want;
        IF lane.agent = ANY (p_limited) AND v_room > 0 THEN
            SELECT * INTO limits FROM postbus._room(lane.agent, v_now);
            v_room := least(v_room, limits.room);
            v_next := least(v_next, limits.again_at);
        END IF;
        v_look := v_room;
        v_keys := NULL;
        v_crowded := NULL;

        WHILE v_room > 0 LOOP
            IF v_budget <= 0 THEN
                v_next := v_now;
                EXIT WHEN v_crowded IS NOT NULL;
                -- Parking a long line takes many turns. Reading past it is far cheaper, so others need not wait.
                v_crowded := coalesce(v_keys, '{}');
                v_look := v_room;
            END IF;
            SELECT count(*) AS seen, array_agg(id) FILTER (WHERE won) AS ids,
                array_agg(key) FILTER (WHERE won AND mailbox IS NOT NULL AND NOT held) AS in_line,
                bool_or(crashes >= 3) AS suspects,
                array_agg(task_id) FILTER (WHERE task_id IS NOT NULL) AS task_ids
            INTO due FROM (
                SELECT *, mailbox IS NULL OR pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), mailbox) AS won
                FROM (
                    SELECT id, key, mailbox, held, crashes, task_id FROM postbus._deliveries
                    WHERE agent = lane.agent AND priority = lane.priority AND state IN ('ready', 'waiting')
                        AND run_at BETWEEN lane.first_at AND v_now AND v_types ?| ARRAY[type, '*']
                        AND (v_crowded IS NULL OR key <> ALL (v_crowded))
                    ORDER BY run_at, id LIMIT v_look FOR UPDATE SKIP LOCKED
                ) locked
            ) tried;
            v_budget := v_budget - due.seen;
            v_ids := coalesce(due.ids, '{}');
            IF cardinality(v_ids) < due.seen THEN
                v_next := least(v_next, v_now + interval '5ms');
            END IF;
            IF due.task_ids IS NOT NULL THEN
                v_ids := postbus._drop_halted(v_ids, due.task_ids, v_now);
                IF cardinality(v_ids) < cardinality(due.ids) THEN
                    v_next := v_now;
                END IF;
            END IF;

            -- A new statement has a new snapshot, taken with the mailbox locks held.
            v_contested := NULL;
            IF due.in_line IS NOT NULL THEN
                SELECT true INTO v_contested FROM unnest(due.in_line) k (key)
                WHERE EXISTS (SELECT FROM postbus._line(lane.agent, k.key) OFFSET 1)
                    OR (SELECT held FROM postbus._deliveries h WHERE h.agent = lane.agent AND h.key = k.key AND held)
                LIMIT 1;
            END IF;
            IF v_contested THEN
                SELECT array_agg(id ORDER BY run_at, id) FILTER (WHERE is_head), array_agg(id) FILTER (WHERE NOT is_head)
                INTO v_ids, v_behind FROM (
                    SELECT id, run_at, mailbox IS NULL OR held
                        OR id = (SELECT h.id FROM postbus._head(d.agent, d.key, v_now) h) AS is_head
                    FROM postbus._deliveries d WHERE id = ANY (v_ids) OFFSET 0) rows;
                IF v_behind IS NOT NULL THEN
                    WITH parked AS (
                        UPDATE postbus._deliveries SET state = 'parked' WHERE id = ANY (v_behind) RETURNING key
                    )
                    SELECT array_agg(DISTINCT key) INTO v_keys FROM parked;
                    -- A late commit can put a parked row at the head, with no ready row left to wake it.
                    v_behind := postbus._wake_heads(array_fill(lane.agent, ARRAY[cardinality(v_keys)]), v_keys);
                    IF v_behind IS NOT NULL THEN
                        PERFORM postbus._announce(v_behind);
                        v_next := v_now;
                    END IF;
                END IF;
            END IF;
            v_ids := v_ids[:v_room];

            IF due.suspects THEN
                WITH suspects AS (
                    SELECT id FROM postbus._deliveries WHERE id = ANY (v_ids) AND crashes >= 3
                ), put_off AS (
                    UPDATE postbus._deliveries SET run_at = v_now + interval '250ms'
                    WHERE id = ANY (array(SELECT id FROM suspects ORDER BY id OFFSET p_suspects)) RETURNING id
                )
                SELECT array(SELECT unnest(v_ids) EXCEPT SELECT id FROM put_off),
                    greatest(p_suspects - (SELECT count(*) FROM suspects), 0)
                INTO v_ids, p_suspects;
                v_next := least(v_next, v_now + interval '250ms');
            END IF;

            IF cardinality(v_ids) > 0 THEN
                WITH taken AS (
                    UPDATE postbus._deliveries SET state = 'running', worker = p_worker, token = p_token # id,
                        held = mailbox IS NOT NULL, stale = false, runs = runs + 1, started_at = v_now
                    WHERE id = ANY (v_ids) RETURNING *
                )
                SELECT array_agg(ROW(
                    d.id, d.token, d.mailbox, d.agent, d.key, d.type, d.message_id, d.task_id, d.attempts, d.runs,
                    d.crashes, d.priority, d.wants_reply, d.aftermath, m.topic, m.key, m.sender, m.depth, m.payload,
                    s.turn, s.state, s.is_large, d.run_at, m.trace)::postbus._claimed)
                INTO v_batch FROM taken d LEFT JOIN LATERAL (
                    SELECT topic, key, sender, depth, trace,
                        CASE WHEN octet_length(payload) <= 4096 THEN payload END AS payload
                    FROM postbus.outbox WHERE message_id = d.message_id LIMIT 1
                ) m ON true LEFT JOIN LATERAL (
                    SELECT turn, CASE WHEN octet_length(state) <= 4096 THEN state END AS state,
                        octet_length(state) > 4096 AS is_large
                    FROM postbus._states WHERE d.mailbox IS NOT NULL AND agent = d.agent AND key = d.key LIMIT 1
                ) s ON true;
                claimed := claimed || v_batch;
                v_room := v_room - cardinality(v_ids);
                p_want := p_want - cardinality(v_ids);
                IF lane.agent = ANY (p_limited) THEN
                    INSERT INTO postbus._starts (agent, at, count)
                    SELECT name, v_now, cardinality(v_ids) FROM postbus._agents
                    WHERE name = lane.agent AND rate_count IS NOT NULL;
                END IF;
            END IF;
            EXIT WHEN due.seen < v_look;
            -- Rows were parked or lost: look further ahead, to get past a long line for one key.
            v_look := least(v_look * 4, greatest(v_budget, 100));
        END LOOP;
    END LOOP;
    next_in := extract(epoch FROM v_next - postbus._now());
END $$;
