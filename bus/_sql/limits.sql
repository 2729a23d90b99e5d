-- Limits on an agent's concurrency and rate, in all and for each tenant. They hold across all workers: whoever starts
-- a limited agent's handlers holds its lock. A handler that resumes is not counted against a rate again.

-- How many more handlers of a limited agent may start now, and when to look again if none may.
CREATE FUNCTION postbus._room(
    p_agent text, p_resumes boolean, p_now timestamptz,
    OUT room integer, OUT again_at timestamptz, OUT limits postbus._agents
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('postbus.limit'), hashtext(p_agent)) THEN
        SELECT 0, p_now + interval '10ms' INTO room, again_at;
        RETURN;
    END IF;
    SELECT * INTO limits FROM postbus._agents WHERE name = p_agent;
    IF limits.concurrency IS NOT NULL THEN
        SELECT limits.concurrency - count(*) INTO room
        FROM postbus._deliveries WHERE agent = p_agent AND state = 'running';
    END IF;
    IF p_resumes THEN
        limits.rate_count := NULL;
        limits.tenant_rate_count := NULL;
    END IF;
    IF limits.rate_count IS NOT NULL THEN
        DELETE FROM postbus._starts WHERE agent = p_agent AND at <= p_now - limits.rate_period;
        SELECT coalesce(sum(count), 0) AS used, coalesce(min(at), p_now) AS oldest INTO v
        FROM postbus._starts WHERE agent = p_agent;
        room := least(room, limits.rate_count - v.used);
        again_at := v.oldest + limits.rate_period;
    END IF;
    IF limits.tenant_rate_count IS NOT NULL THEN
        DELETE FROM postbus._tenant_starts WHERE ctid = ANY (array(
            SELECT ctid FROM postbus._tenant_starts
            WHERE agent = p_agent AND at <= p_now - limits.tenant_rate_period AND count > 0
            ORDER BY at LIMIT 1000 FOR UPDATE SKIP LOCKED));
    END IF;
END $$;

-- As _room, for each of these tenants, as {tenant: room}. Work of no tenant has no such limit.
CREATE FUNCTION postbus._tenant_rooms(
    a postbus._agents, p_tenants text[], p_now timestamptz, OUT rooms jsonb, OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_running jsonb := (
        SELECT jsonb_object_agg(tenant, count) FROM (
            SELECT tenant, count(*) FROM postbus._deliveries
            WHERE a.tenant_concurrency IS NOT NULL AND agent = a.name AND state = 'running' GROUP BY tenant) counted);
BEGIN
    SELECT jsonb_object_agg(t.name,
            least(a.tenant_concurrency - coalesce((v_running -> t.name)::integer, 0), a.tenant_rate_count - s.used)),
        min(s.oldest) + a.tenant_rate_period
    INTO rooms, again_at FROM unnest(p_tenants) t (name), LATERAL (
        SELECT coalesce(sum(count), 0) AS used, coalesce(min(at), p_now) AS oldest FROM (
            SELECT count, at FROM postbus._tenant_starts
            WHERE a.tenant_rate_count IS NOT NULL AND agent = a.name AND tenant = t.name
                AND at + a.tenant_rate_period > p_now OFFSET 0) recent) s
    WHERE t.name <> '';
END $$;

-- Those of the deliveries that their tenants have room for, in the same order.
CREATE FUNCTION postbus._within_rooms(p_ids bigint[], p_rooms jsonb) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN array(
        SELECT id FROM (
            SELECT id, turn, row_number() OVER (PARTITION BY tenant ORDER BY turn) > (p_rooms -> tenant)::bigint AS is_over
            FROM unnest(p_ids) WITH ORDINALITY given (id, turn),
                LATERAL (SELECT tenant FROM postbus._deliveries d WHERE d.id = given.id OFFSET 0) d) counted
        WHERE is_over IS NOT TRUE ORDER BY turn);
END $$;

-- Counts the deliveries against the agent's rates.
CREATE FUNCTION postbus._count_starts(a postbus._agents, p_ids bigint[], p_now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF a.rate_count IS NOT NULL THEN
        INSERT INTO postbus._starts (agent, at, count) VALUES (a.name, p_now, cardinality(p_ids));
    END IF;
    IF a.tenant_rate_count IS NOT NULL THEN
        INSERT INTO postbus._tenant_starts (agent, tenant, at, count)
        SELECT a.name, tenant, p_now, count(*) FROM postbus._deliveries WHERE id = ANY (p_ids) AND tenant <> ''
        GROUP BY tenant;
    END IF;
END $$;
