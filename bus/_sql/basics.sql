-- What every other file uses: the revision's marker, the clock, and checks of the server.

-- Every named statement mentions this view, and each revision gives it a new name. So a process of another
-- version fails before it writes anything, even in mid-run: see _db/statements.py.
CREATE VIEW postbus._revision_0003 AS SELECT;

-- How far the bus's clock is ahead of the real one. The test fixture replaces this function to move time on.
CREATE FUNCTION postbus._skipped() RETURNS interval LANGUAGE sql STABLE PARALLEL SAFE
AS $$ SELECT interval '0' $$;

-- The bus's clock. Every instant is computed here, never on a client.
CREATE FUNCTION postbus._clock() RETURNS timestamptz LANGUAGE sql VOLATILE
AS $$ SELECT clock_timestamp() + postbus._skipped() $$;

-- For calls that may write nothing, and so would never notice that a failover left them on a standby.
CREATE FUNCTION postbus._check_primary() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only';
    END IF;
END $$;

-- jsonb refuses U+0000, lone surrogates and huge numbers, which stored text may hold. The first two
-- show as U+FFFD; a value that still does not fit shows as one string.
CREATE FUNCTION postbus._jsonb(p_json text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN p_json::jsonb;
EXCEPTION WHEN data_exception OR program_limit_exceeded OR statement_too_complex THEN
    BEGIN
        RETURN regexp_replace(replace(p_json, '\\', '\u005c'),
            '\\u0000|\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]..', '\\ufffd', 'gi')::jsonb;
    EXCEPTION WHEN data_exception OR program_limit_exceeded OR statement_too_complex THEN
        RETURN to_jsonb(p_json);
    END;
END $$;

-- A step's idempotency key. _engine/names.py has a twin.
CREATE FUNCTION postbus._step_key(p_message_id text, p_agent text, p_key text, p_name text) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT encode(substr(sha256(convert_to(concat_ws(E'\x1f', p_message_id, p_agent, p_key, p_name), 'UTF8')), 1, 16), 'hex')
$$;

-- Lets a client whose COMMIT got no answer learn its outcome. The transaction's id alone cannot say: after
-- a crash or a failover, the id of one that was lost is given out again.
CREATE TABLE postbus._commits (
    marked_at timestamptz,
    xid xid8,
    PRIMARY KEY (marked_at, xid)
);

-- Marks the current transaction in _commits. Returns no row if the transaction has written nothing.
CREATE FUNCTION postbus._record_commit() RETURNS SETOF postbus._commits LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    v_xid xid8 := pg_current_xact_id_if_assigned();
BEGIN
    IF v_xid IS NULL THEN
        RETURN;
    END IF;
    -- A client gives up long before an hour has passed.
    IF random() < 0.02 AND has_table_privilege('postbus._commits', 'DELETE') THEN
        DELETE FROM postbus._commits WHERE ctid = ANY (array(
            SELECT ctid FROM postbus._commits WHERE marked_at < now() - interval '1h'
            ORDER BY marked_at LIMIT 1000 FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN QUERY INSERT INTO postbus._commits VALUES (clock_timestamp(), v_xid) RETURNING *;
END $$;
