-- Limits on an agent's concurrency and rate, which hold across all workers.

-- How many more handlers of a limited agent may start now, and when to look again if none may.
CREATE FUNCTION postbus._room(p_agent text, p_now timestamptz, OUT room integer, OUT again_at timestamptz)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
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
