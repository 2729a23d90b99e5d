-- Lets a client whose COMMIT got no answer learn its outcome. The transaction's id alone cannot say: after
-- a crash or a failover, the id of one that was lost is given out again.
CREATE TABLE postbus._commits (
    marked_at timestamptz,
    xid xid8,
    PRIMARY KEY (marked_at, xid)
);

-- Returns no row if the transaction has written nothing.
CREATE FUNCTION postbus._mark_commit() RETURNS SETOF postbus._commits LANGUAGE plpgsql SET enable_seqscan = off AS $$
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
