-- Workers coming and going.

-- The advisory locks that are held in this database.
CREATE VIEW postbus._advisory_locks AS
SELECT pid, virtualtransaction, classid, objid, objsubid, mode FROM pg_locks
WHERE locktype = 'advisory' AND granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- A worker's heartbeat connection holds this lock for as long as it lives. A pooled worker can hold
-- none, and gets the benefit of the doubt.
CREATE FUNCTION postbus._is_connected(p_worker text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM postbus._workers WHERE name = p_worker AND pooled)
    OR EXISTS (SELECT FROM postbus._advisory_locks
        WHERE classid = hashtext('postbus.alive')::oid AND objid = hashtext(p_worker)::oid AND objsubid = 2)
$$;

-- Makes the workers look again at what they have claimed. Each notices at its next heartbeat.
CREATE FUNCTION postbus._request_recheck(p_workers text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    UPDATE postbus._workers SET rechecks = rechecks + 1 WHERE name = ANY (p_workers);
END $$;

-- Ends the transactions that a worker's lost connections left open: its exchanges, and the SQL sessions of
-- the given claims. They would keep their locks until TCP gave up, and block whoever takes over.
CREATE FUNCTION postbus._end_transactions(p_worker text, p_tokens bigint[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_open text[] := array(
        SELECT virtualtransaction FROM postbus._advisory_locks
        WHERE mode = 'ShareLock' AND pid <> pg_backend_pid() AND CASE objsubid
            WHEN 2 THEN classid = hashtext('postbus.worker')::oid AND objid = hashtext(p_worker)::oid
            ELSE classid::bigint << 32 | objid::bigint = ANY (p_tokens) END);
BEGIN
    -- A pooler lends a connection to someone else the moment its transaction ends, and a signal meant
    -- for the one would hit the other. So only a transaction that shows no sign of ending gets it.
    IF EXISTS (SELECT FROM postbus._workers WHERE name = coalesce(p_worker, name) AND pooled) THEN
        FOR i IN 1..20 LOOP
            EXIT WHEN NOT EXISTS (SELECT FROM postbus._advisory_locks WHERE virtualtransaction = ANY (v_open));
            PERFORM pg_sleep(0.05);
        END LOOP;
    END IF;
    PERFORM pg_terminate_backend(pid) FROM (
        SELECT DISTINCT pid FROM postbus._advisory_locks WHERE virtualtransaction = ANY (v_open)) holders;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'postbus: cannot end the transactions of a lost worker. Run workers and sweepers as one role.';
END $$;

-- After a lost connection. Moves to a new epoch, which refuses exchanges that are still on their way, and
-- hands back claims whose answer never arrived. Returns false if the worker was evicted. The worker
-- names a higher epoch at each try, so a try that it gave up on does nothing if it arrives late.
CREATE FUNCTION postbus._reconnect_worker(p_worker text, p_epoch integer, p_known bigint[]) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '2s'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    d postbus._deliveries;
BEGIN
    PERFORM postbus._check_primary();
    IF NOT EXISTS (SELECT FROM postbus._workers WHERE name = p_worker AND epoch < p_epoch) THEN
        RETURN false;
    END IF;
    PERFORM postbus._end_transactions(p_worker, NULL);
    PERFORM pg_advisory_xact_lock(hashtext('postbus.worker'), hashtext(p_worker));
    UPDATE postbus._workers SET epoch = p_epoch WHERE name = p_worker AND epoch < p_epoch;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    FOR d IN SELECT * FROM postbus._deliveries
        WHERE state = 'running' AND worker = p_worker AND token NOT IN (SELECT unnest(p_known)) FOR UPDATE
    LOOP
        PERFORM postbus._notify_unclaimed(postbus._end_unfinished(d, 'release', 0, NULL, NULL));
    END LOOP;
    RETURN true;
END $$;

-- Removes a worker and frees its deliveries. With p_beats it is an eviction: it applies only if the
-- counter still stands there, and counts as a crash. Returns how many it freed, or null if it did nothing.
CREATE FUNCTION postbus._remove_worker(p_worker text, p_beats bigint) RETURNS integer
LANGUAGE plpgsql SET lock_timeout = '2s'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_count integer := 0;
    d postbus._deliveries;
BEGIN
    PERFORM FROM postbus._workers WHERE name = p_worker AND beats = coalesce(p_beats, beats) FOR UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM postbus._end_transactions(p_worker, array(
        SELECT token FROM postbus._deliveries WHERE state = 'running' AND worker = p_worker));
    DELETE FROM postbus._workers WHERE name = p_worker;
    PERFORM pg_advisory_xact_lock(hashtext('postbus.worker'), hashtext(p_worker));
    PERFORM postbus._lock_mailboxes(array(
        SELECT mailbox FROM postbus._deliveries WHERE state = 'running' AND worker = p_worker AND crashes >= 4));
    FOR d IN SELECT * FROM postbus._deliveries WHERE state = 'running' AND worker = p_worker FOR UPDATE LOOP
        PERFORM postbus._notify_unclaimed(postbus._end_unfinished(
            d, CASE WHEN p_beats IS NULL THEN 'release' ELSE 'crash' END, 0,
            postbus._worker_in_error(p_worker, d.tenant) || ' died or stopped answering', NULL));
        v_count := v_count + 1;
    END LOOP;
    RETURN v_count;
END $$;

-- Each set of subscriptions that a worker ever ran an agent with. An old worker that starts again adds no row,
-- so it does not pass for the newest code.
CREATE TABLE postbus._versions (
    agent text COLLATE "C",
    digest bytea,
    first_seen timestamptz NOT NULL,
    subscriptions jsonb NOT NULL,
    PRIMARY KEY (agent, digest)
);

-- Records in _versions what a joining worker declares.
CREATE FUNCTION postbus._note_versions() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._versions
    SELECT key, sha256(convert_to(value::text, 'UTF8')), postbus._clock(), value FROM jsonb_each(NEW.declares)
    ORDER BY key ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER note_versions AFTER INSERT ON postbus._workers
    FOR EACH ROW EXECUTE FUNCTION postbus._note_versions();
