-- Tenants take turns. The index that claims read puts each tenant's due deliveries in a lane of their own, and a claim
-- goes round the lanes from where its worker's last claim stopped. It reads about as many lanes as it takes
-- deliveries, so its cost depends neither on the number of tenants nor on their backlogs. Nothing is shared but the
-- index: publishers still only insert, and workers wait for no common row.

-- The deliveries that a claim may take once they are due. Their lanes:
--   0         no tenant's, due or not
--   above 0   a tenant's, and due
--   below -1  the same for handlers that resume, which no rate holds up
--   -1        would be in one of those two, but is not known to be due. So a tenant that only waits costs no look.
CREATE VIEW postbus._claimable AS
SELECT id, agent, tenant, key, type, priority, run_at, state, runs, mailbox,
    CASE WHEN tenant = '' AND NOT resumes THEN 0
        WHEN run_at > coalesce(lined_up_at, queued_at) THEN -1
        WHEN resumes THEN -2 - (hashtextextended(tenant, 0) & 4611686018427387903)
        ELSE 1 + (hashtextextended(tenant, 0) & 4611686018427387903) END AS lane
FROM postbus._deliveries WHERE state IN ('ready', 'waiting');

-- The claimable deliveries with a priority or a lane other than 0. While there are none, claims take short paths.
CREATE VIEW postbus._unusual AS
SELECT priority FROM postbus._deliveries
WHERE (priority <> 0 OR tenant <> '' OR resumes) AND state IN ('ready', 'waiting');

-- Moves what has come due into its lane. It takes from both ends, so that a million that came due at once hold up no
-- later one. Returns when to do so again, and who has lanes in use, as {priority: [agent, ...]}.
CREATE FUNCTION postbus._line_up(
    p_agents text[], p_priorities smallint[], p_now timestamptz, OUT again_at timestamptz, OUT lined jsonb, OUT resumed jsonb
) LANGUAGE plpgsql AS $$
BEGIN
    FOR is_moved IN 0..1 LOOP
        SELECT min(first_at), jsonb_object_agg(level, agents) FILTER (WHERE agents IS NOT NULL),
            jsonb_object_agg(level, resuming) FILTER (WHERE resuming IS NOT NULL)
        INTO again_at, lined, resumed FROM unnest(p_priorities) p (level), LATERAL (
            SELECT min((SELECT run_at FROM postbus._claimable WHERE agent = name AND priority = level AND lane = -1
                    AND run_at < 'infinity' ORDER BY run_at LIMIT 1)) AS first_at,
                array_agg(name) FILTER (WHERE (SELECT true FROM postbus._claimable
                    WHERE agent = name AND priority = level AND lane > 0 ORDER BY lane LIMIT 1)) AS agents,
                array_agg(name) FILTER (WHERE (SELECT true FROM postbus._claimable
                    WHERE agent = name AND priority = level AND lane < -1 ORDER BY lane LIMIT 1)) AS resuming
            FROM unnest(p_agents) a (name)) found;
        EXIT WHEN is_moved = 1 OR (again_at <= p_now) IS NOT TRUE;
        UPDATE postbus._deliveries SET lined_up_at = p_now WHERE id = ANY (array(
            SELECT id FROM unnest(p_agents) a (name), unnest(p_priorities) p (level), LATERAL (
                SELECT * FROM (
                    SELECT id FROM postbus._claimable WHERE agent = name AND priority = level AND lane = -1
                        AND run_at <= p_now ORDER BY run_at, id LIMIT 200 FOR UPDATE SKIP LOCKED) oldest
                UNION ALL
                SELECT * FROM (
                    SELECT id FROM postbus._claimable WHERE agent = name AND priority = level AND lane = -1
                        AND run_at <= p_now ORDER BY run_at DESC, id DESC LIMIT 20 FOR UPDATE SKIP LOCKED) newest) due));
    END LOOP;
    again_at := CASE WHEN again_at <= p_now THEN p_now + interval '5ms' ELSE again_at END;
END $$;

-- An agent's lanes within those bounds, in order. A caller that stops early does not pay for the rest.
CREATE FUNCTION postbus._lanes(p_agent text, p_priority smallint, p_first bigint, p_last bigint)
RETURNS TABLE (lane bigint, tenant text) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (lane, tenant) AS (
        SELECT p_first - 1, NULL::text COLLATE "C"
        UNION ALL
        SELECT n.* FROM found f, LATERAL (
            SELECT lane, tenant FROM postbus._claimable
            WHERE agent = p_agent AND priority = p_priority AND lane > f.lane AND lane <= p_last
            ORDER BY lane LIMIT 1) n
    )
    SELECT * FROM found WHERE tenant IS NOT NULL
$$;

-- Locks up to p_look due deliveries of these agents, and returns them in the order of their turns.
--   turn      the lane that had the last turn; null begins anywhere
--   p_limits  the agent's, if it is limited. A tenant that has no room, or is being erased, is passed over.
--   p_reach   how many times its room to lock of a tenant, to get past rows that cannot start
--   agents    with `lanes`, those of the ids
--   passed    how many lanes gave nothing
--   has_more  whether another look may find more
CREATE FUNCTION postbus._take_turns(
    p_agents text[], p_priority smallint, p_resumes boolean, p_handles jsonb, p_look integer, p_crowded integer[],
    p_limits postbus._agents, p_reach integer, p_now timestamptz,
    INOUT turn bigint, OUT ids bigint[], OUT agents text[], OUT lanes bigint[], OUT rooms jsonb, OUT passed integer,
    OUT has_more boolean, OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_first bigint := CASE WHEN p_resumes THEN -4611686018427387905 ELSE 1 END;
    v_last bigint := CASE WHEN p_resumes THEN -2 ELSE 4611686018427387904 END;
    v_lanes bigint[];
    v_tenants text[];
    v_barred jsonb;
    v_open integer;                         -- the lanes that have room
    v record;
BEGIN
    turn := coalesce(turn, v_first + (random() * 4e18)::bigint);
    SELECT array_agg(lane), array_agg(tenant) INTO v_lanes, v_tenants FROM (
        SELECT lane, min(tenant) AS tenant FROM unnest(p_agents) a (name), LATERAL (
            SELECT * FROM postbus._lanes(name, p_priority, greatest(turn + 1, v_first), v_last)
            UNION ALL
            (SELECT 0, '' FROM postbus._claimable
             WHERE NOT p_resumes AND agent = name AND priority = p_priority AND lane = 0 AND run_at <= p_now
             ORDER BY run_at LIMIT 1)
            UNION ALL
            SELECT * FROM postbus._lanes(name, p_priority, v_first, turn)
            LIMIT p_look + 1) l
        GROUP BY lane ORDER BY lane <= turn, lane LIMIT p_look + 1) next;
    has_more := cardinality(v_lanes) > p_look;
    v_lanes := v_lanes[:p_look];
    v_tenants := v_tenants[:p_look];
    v_open := cardinality(v_lanes);
    IF p_limits.tenant_concurrency IS NOT NULL OR p_limits.tenant_rate_count IS NOT NULL THEN
        SELECT * INTO rooms, again_at FROM postbus._tenant_rooms(p_limits, v_tenants, p_now);
    END IF;
    SELECT jsonb_object_agg(tenant, 0) INTO v_barred FROM postbus._barred_tenants;
    rooms := coalesce(rooms || v_barred, rooms, v_barred);
    IF rooms IS NOT NULL THEN
        SELECT v_open - count(*) INTO v_open FROM unnest(v_tenants) name WHERE (rooms -> name)::integer <= 0;
    END IF;
    WITH locked AS (
        SELECT d.id, d.agent, l.lane, l.place, q.quota,
            row_number() OVER (PARTITION BY l.place ORDER BY d.run_at, d.id) AS round
        FROM unnest(v_lanes, v_tenants) WITH ORDINALITY l (lane, tenant, place), LATERAL (
            SELECT least((p_look - 1) / greatest(v_open, 1) + 1, (rooms -> l.tenant)::bigint * p_reach) AS quota
        ) q, LATERAL (
            -- In a fixed order, one of a tenant's agents could starve another.
            SELECT due.* FROM (SELECT name FROM unnest(p_agents) name WHERE q.quota > 0 ORDER BY random()) a, LATERAL (
                SELECT id, agent, run_at FROM postbus._claimable
                WHERE agent = a.name AND priority = p_priority AND lane = l.lane AND run_at <= p_now
                    AND p_handles -> a.name ?| ARRAY[type, '*'] AND (mailbox = ANY (p_crowded)) IS NOT TRUE
                ORDER BY run_at, id LIMIT q.quota FOR UPDATE SKIP LOCKED) due
            LIMIT greatest(q.quota, 0)) d
    )
    SELECT array_agg(id ORDER BY round, place) AS ids, array_agg(lane ORDER BY round, place) AS lanes,
        array_agg(agent ORDER BY round, place) AS agents,
        bool_or(round = quota) AS has_full_lane, count(*) FILTER (WHERE round = 1) AS served
    INTO v FROM locked;
    ids := v.ids[:p_look];
    agents := v.agents[:p_look];
    lanes := v.lanes[:p_look];
    passed := coalesce(cardinality(v_lanes), 0) - v.served;
    turn := CASE WHEN has_more THEN v_lanes[p_look] ELSE coalesce(v.lanes[cardinality(ids)], turn) END;
    has_more := (has_more OR v.has_full_lane) IS TRUE;
END $$;

-- Where none of a lane's locked rows was admitted, goes on to its first that may start, a few hundred rows at most.
-- Otherwise each row of a long queue for one key, or of a paused task, would cost its tenant a turn.
CREATE FUNCTION postbus._clear_lanes(
    p_locked bigint[], p_agents text[], p_lanes bigint[], p_admitted bigint[], p_priority smallint, p_handles jsonb,
    p_now timestamptz, INOUT budget integer, OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_look integer;
    v_locked bigint[];
    stuck record;
    v record;
BEGIN
    FOR stuck IN
        SELECT agent, lane FROM unnest(p_locked, p_agents, p_lanes) l (id, agent, lane)
        GROUP BY agent, lane HAVING NOT bool_or(id = ANY (p_admitted))
    LOOP
        FOREACH v_look IN ARRAY '{4, 16, 64, 256}'::integer[] LOOP
            EXIT WHEN budget <= 0;
            v_locked := array(
                SELECT id FROM postbus._claimable
                WHERE agent = stuck.agent AND priority = p_priority AND lane = stuck.lane AND run_at <= p_now
                    AND p_handles -> stuck.agent ?| ARRAY[type, '*']
                ORDER BY run_at, id LIMIT v_look FOR UPDATE SKIP LOCKED);
            EXIT WHEN cardinality(v_locked) = 0;
            budget := budget - cardinality(v_locked);
            v := postbus._admit(v_locked, p_now);
            again_at := least(again_at, v.again_at);
            EXIT WHEN cardinality(v.ids) > 0 OR v.has_missed_mail OR cardinality(v_locked) < v_look;
        END LOOP;
    END LOOP;
END $$;
