-- Leases: the claims of agents that work over HTTP.

-- A claim made over HTTP. It belongs to no connection and no server, and lasts until its time is up.
-- Lock order: mailboxes, leases, deliveries.
CREATE TABLE postbus._leases (
    delivery_id bigint,
    token bigint,
    expires_at timestamptz NOT NULL,        -- once it has ended, when to forget it
    seconds float8 NOT NULL,
    request bigint,                         -- a hash of the agent and the claim's Idempotency-Key
    mailbox integer,
    ended text,                             -- done, retry, dead or release: the answer to a repeated call
    worker text COLLATE "C" NOT NULL,
    PRIMARY KEY (delivery_id, token)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX leases_by_expiry ON postbus._leases (expires_at);
CREATE INDEX leases_by_request ON postbus._leases (request) WHERE request IS NOT NULL;
CREATE INDEX leases_by_worker ON postbus._leases (worker) WHERE ended IS NULL;

-- The workers that claim over HTTP, only for people to see. They are never evicted: their leases expire one by one.
CREATE TABLE postbus._http_workers (
    name text COLLATE "C" PRIMARY KEY,
    host text NOT NULL,
    handles jsonb NOT NULL,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    last_seen timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (fillfactor = 30, vacuum_truncate = false);

-- Where the tenants' turns stand for each agent that works over HTTP. A Python worker remembers its own. Workers that
-- ask for different types go round apart, or one would keep setting the other back.
CREATE UNLOGGED TABLE postbus._lease_turns (
    agent text COLLATE "C",
    types integer,                          -- a hash
    turns jsonb NOT NULL,
    PRIMARY KEY (agent, types)
) WITH (fillfactor = 30, vacuum_truncate = false);

-- The HTTP workers that called lately, or still hold a lease.
CREATE VIEW postbus._live_http_workers AS
SELECT * FROM postbus._http_workers w
WHERE last_seen > statement_timestamp() - interval '20s'
    OR EXISTS (SELECT FROM postbus._leases l
        WHERE l.worker = w.name AND ended IS NULL AND expires_at > statement_timestamp() + postbus._skipped());

-- Shows an HTTP worker as running, and forgets those that have long been silent.
CREATE FUNCTION postbus._record_http_worker(p_worker text, p_host text, p_handles jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- Most claims so write nothing, and do not queue for one row.
    IF EXISTS (SELECT FROM postbus._http_workers
        WHERE name = p_worker AND handles @> p_handles AND last_seen > clock_timestamp() - interval '2s')
    THEN
        RETURN;
    END IF;
    INSERT INTO postbus._http_workers AS old (name, host, handles) VALUES (p_worker, p_host, p_handles)
    ON CONFLICT (name) DO UPDATE
    SET host = excluded.host, handles = old.handles || excluded.handles, last_seen = excluded.last_seen;
    DELETE FROM postbus._http_workers WHERE name IN (
        SELECT name FROM postbus._http_workers w WHERE last_seen < clock_timestamp() - interval '1h'
            AND NOT EXISTS (SELECT FROM postbus._leases l WHERE l.worker = w.name AND ended IS NULL)
        FOR UPDATE SKIP LOCKED);
END $$;

-- Claims deliveries as leases. A repeat of a p_key that got leases takes nothing new: it renews and returns those that
-- still hold.
CREATE FUNCTION postbus._lease(
    p_worker text, p_agent text, p_types text[], p_token bigint, p_want integer, p_seconds float8, p_key text,
    OUT claimed postbus._claimed[], OUT next_in float8, OUT expires_at timestamptz, OUT is_repeat boolean
) LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_request bigint := hashtextextended(p_key, hashtextextended(p_agent, 0));
    v_turns jsonb;
BEGIN
    IF v_request IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock(hashtext('postbus.request'), hashint8(v_request));
    END IF;
    expires_at := postbus._clock() + make_interval(secs => p_seconds);
    is_repeat := EXISTS (SELECT FROM postbus._leases WHERE request = v_request);
    IF is_repeat THEN
        IF EXISTS (SELECT FROM postbus._leases WHERE request = v_request AND worker || '' <> p_worker) THEN
            RAISE EXCEPTION USING ERRCODE = 'PB422',
                MESSAGE = 'This Idempotency-Key belongs to a claim of another worker. Take a new key for each claim.';
        END IF;
        WITH renewed AS (
            UPDATE postbus._leases l SET expires_at = _lease.expires_at
            WHERE request = v_request AND ended || '' IS NULL AND l.expires_at > postbus._clock()
            RETURNING delivery_id, token
        )
        SELECT array_agg(c) INTO claimed FROM renewed r,
            LATERAL (SELECT d FROM postbus._deliveries d WHERE id = r.delivery_id AND token = r.token LIMIT 1) held,
            postbus._claim_row(held.d) c;
        RETURN;
    END IF;
    SELECT c.claimed, c.next_in, c.turns INTO claimed, next_in, v_turns
    FROM postbus._claim(p_worker, jsonb_build_object(p_agent, p_types), p_token, p_want, ARRAY[p_agent], NULL,
        array(SELECT name FROM postbus._agents WHERE name = p_agent
            AND num_nonnulls(concurrency, rate_count, tenant_concurrency, tenant_rate_count) > 0),
        1, (SELECT turns FROM postbus._lease_turns WHERE agent = p_agent AND types = hash_array(p_types))) c;
    -- Of two claims at once, one moves the turns on, and neither waits.
    IF v_turns IS NOT NULL
        AND pg_try_advisory_xact_lock(hashtext('postbus.turns'), hashtext(p_agent) # hash_array(p_types))
    THEN
        INSERT INTO postbus._lease_turns VALUES (p_agent, hash_array(p_types), v_turns)
        ON CONFLICT (agent, types) DO UPDATE SET turns = excluded.turns;
    END IF;
    INSERT INTO postbus._leases (delivery_id, token, expires_at, seconds, request, mailbox, worker)
    SELECT c.id, c.token, _lease.expires_at, p_seconds, v_request, c.mailbox, p_worker FROM unnest(claimed) c;
END $$;

-- Extends a lease from now. Returns the new expiry, or null if the lease is lost.
CREATE FUNCTION postbus._renew_lease(p_id bigint, p_token bigint, p_seconds float8) RETURNS timestamptz
LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_expires_at timestamptz;
BEGIN
    UPDATE postbus._leases SET expires_at = postbus._clock() + make_interval(secs => coalesce(p_seconds, seconds))
    WHERE delivery_id = p_id AND token = p_token AND ended || '' IS NULL AND expires_at > postbus._clock()
        AND EXISTS (SELECT FROM postbus._deliveries WHERE id = p_id AND token = p_token)
    RETURNING expires_at INTO v_expires_at;
    RETURN v_expires_at;
END $$;

-- Commits one of p_finished and p_unfinished, if the lease still holds. Returns how the lease ended, now or
-- before, or null if it is lost.
CREATE FUNCTION postbus._close_lease(
    p_id bigint, p_token bigint, p_finished postbus._finished[], p_unfinished postbus._unfinished[]
) RETURNS text LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    l postbus._leases;
    v record;
    v_ended record;
BEGIN
    PERFORM postbus._check_primary();
    PERFORM postbus._lock_mailboxes(array(
        SELECT mailbox FROM postbus._leases WHERE delivery_id = p_id AND token = p_token));
    SELECT * INTO l FROM postbus._leases WHERE delivery_id = p_id AND token = p_token FOR UPDATE;
    IF NOT FOUND OR l.ended IS NOT NULL OR l.expires_at <= postbus._clock() THEN
        RETURN l.ended;
    END IF;
    IF p_finished IS NOT NULL THEN
        SELECT * INTO v FROM postbus._finish(p_finished);
        PERFORM postbus._notify_unclaimed(v.fresh);
        l.ended := CASE WHEN v.accepted IS NOT NULL THEN 'done' END;
    ELSIF p_unfinished IS NOT NULL THEN
        SELECT * INTO v_ended FROM postbus._commit_unfinished(p_unfinished[1]);
        PERFORM postbus._notify_unclaimed(v_ended.fresh);
        l.ended := CASE WHEN v_ended.accepted THEN p_unfinished[1].kind END;
    END IF;
    IF l.ended IS NULL THEN
        DELETE FROM postbus._leases WHERE delivery_id = p_id AND token = p_token;
    ELSE
        -- To the minute, so that the sweeper forgets them in batches.
        UPDATE postbus._leases SET ended = l.ended, expires_at = date_trunc('minute', postbus._clock()) + interval '16m'
        WHERE delivery_id = p_id AND token = p_token;
    END IF;
    RETURN l.ended;
END $$;

-- The sweeper's chore for leases whose time is up. An expiry counts as a crash.
CREATE FUNCTION postbus._expire_leases() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_due postbus._leases[] := array(
        SELECT l FROM postbus._leases l WHERE expires_at <= v_now ORDER BY expires_at LIMIT 500);
    l postbus._leases;
    d postbus._deliveries;
BEGIN
    PERFORM postbus._lock_mailboxes(array(SELECT mailbox FROM unnest(v_due) WHERE ended IS NULL));
    FOREACH l IN ARRAY v_due LOOP
        -- The lease may have been extended or ended since.
        DELETE FROM postbus._leases
        WHERE delivery_id = l.delivery_id AND token = l.token AND expires_at + interval '0' <= v_now;
        CONTINUE WHEN NOT FOUND OR l.ended IS NOT NULL;
        SELECT * INTO d FROM postbus._deliveries WHERE id = l.delivery_id AND token = l.token FOR UPDATE;
        CONTINUE WHEN NOT FOUND;
        PERFORM postbus._notify_unclaimed(postbus._end_unfinished(d, 'crash', 0,
            postbus._worker_in_error(l.worker, d.tenant) || ' let its lease expire: it stopped, or did not extend it in time',
            NULL));
    END LOOP;
    RETURN cardinality(v_due);
END $$;
