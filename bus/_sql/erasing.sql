-- What the engine knows of an erase. recovery/erase does the rest.

-- The tenants whose erase has begun and not finished. Nothing of theirs is claimed, so what is half deleted never runs.
CREATE TABLE postbus._erasures (
    tenant text COLLATE "C" PRIMARY KEY,
    id uuid NOT NULL DEFAULT gen_random_uuid(),     -- tells it from a later erase of the same name
    counts jsonb NOT NULL                   -- of what is deleted so far
) WITH (fillfactor = 30, vacuum_truncate = false);

-- Only claims and _hold_off_erase read this view, so its lock shows an erase who may have missed its beginning.
CREATE VIEW postbus._barred_tenants AS SELECT tenant FROM postbus._erasures;

-- The error for a publish from outside for one of these tenants, or null. What handlers and the sweeper publish is
-- stored and erased with the rest, since an error would hold up the work of others that commits with it.
CREATE FUNCTION postbus._being_erased(p_tenants text[]) RETURNS text LANGUAGE plpgsql STABLE SET jit = off AS $$
BEGIN
    RETURN (
        SELECT format('The tenant %L is being erased. Nothing was published. Once that has finished, the name is a new, '
            'empty tenant. If the erase was interrupted, run `postbus erase` again.', tenant)
        FROM postbus._erasures WHERE tenant = ANY (p_tenants) LIMIT 1);
END $$;

-- Raises the error of _being_erased, if there is one.
CREATE FUNCTION postbus._refuse_erased(p_tenants text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_error text := postbus._being_erased(p_tenants);
BEGIN
    IF v_error IS NOT NULL THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = v_error;
    END IF;
END $$;

-- For a transaction that writes a tenant's data and holds no claim. Raises if the tenant is being erased, and an erase
-- that begins later waits for the transaction.
CREATE FUNCTION postbus._hold_off_erase(p_tenant text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF p_tenant = '' THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM postbus._barred_tenants WHERE tenant = p_tenant) THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = format('The tenant %L is being erased, so nothing more is '
            'stored for it. If the erase was interrupted, run `postbus erase` again.', p_tenant);
    END IF;
END $$;

-- Whether the tenant was erased here, and that message of its is gone. It runs as its owner, for a publisher's role.
CREATE FUNCTION postbus._was_erased(p_message_id text, p_tenant text) RETURNS boolean LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    IF EXISTS (SELECT FROM postbus.outbox WHERE message_id = p_message_id AND tenant || '' = p_tenant) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM postbus._erasures WHERE tenant = p_tenant) OR EXISTS (
        SELECT FROM postbus._task_log WHERE CASE event WHEN 'erased' THEN detail::json ->> 'tenant' = p_tenant END);
END $$;

-- Where up to p_most of a tenant's rows are, in a table that has the column `tenant`.
CREATE FUNCTION postbus._find_rows(p_table text, p_tenant text, p_most integer, OUT places tid[]) LANGUAGE plpgsql
SET jit = off AS $$
BEGIN
    EXECUTE format('SELECT array(SELECT ctid FROM postbus.%I WHERE tenant = $1 AND tenant <> '''' LIMIT $2)', p_table)
    INTO places USING p_tenant, p_most;
END $$;

-- Deletes the rows that _find_rows found. One that has moved since stays, as does another's that took its place.
CREATE FUNCTION postbus._delete_rows(p_table text, p_tenant text, p_places tid[], OUT deleted bigint) LANGUAGE plpgsql
AS $$
BEGIN
    EXECUTE format('DELETE FROM postbus.%I WHERE ctid = ANY ($2) AND tenant || '''' = $1', p_table)
    USING p_tenant, p_places;
    GET DIAGNOSTICS deleted = ROW_COUNT;
END $$;
