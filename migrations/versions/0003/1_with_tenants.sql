-- Tenants. What is stored so far belongs to none.
ALTER TABLE postbus.outbox ADD tenant text COLLATE "C" NOT NULL DEFAULT '';

ALTER TABLE postbus.inbox ADD tenant text COLLATE "C" NOT NULL DEFAULT '';

ALTER TABLE postbus._states ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    DROP CONSTRAINT _states_pkey, ADD PRIMARY KEY (agent, tenant, key);

ALTER TABLE postbus._agents ADD tenant_concurrency integer, ADD tenant_rate_count integer,
    ADD tenant_rate_period interval;

ALTER TABLE postbus._deliveries ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    ADD resumes boolean NOT NULL DEFAULT false, ADD lined_up_at timestamptz;

CREATE TYPE postbus._outgoing AS (
    message_id text, task_id text, topic text, key text, type text, payload text, recipient text, delay float8,
    priority smallint, sender text, sender_key text, caused_by text, depth integer, after_end boolean,
    wants_reply boolean, settings text, trace text, dropped text, tenant text
);
ALTER TYPE postbus._finished ALTER ATTRIBUTE messages TYPE postbus._outgoing[];
ALTER TYPE postbus._step_write ALTER ATTRIBUTE messages TYPE postbus._outgoing[];

-- A publisher's role goes on publishing before grant_access is called again.
DO $$
DECLARE
    g record;
BEGIN
    FOR g IN SELECT DISTINCT attrelid::regclass AS target, grantee::regrole AS role FROM pg_attribute, aclexplode(attacl)
        WHERE attrelid IN ('postbus.outbox'::regclass, 'postbus._tasks'::regclass) AND attname = 'task_id'
            AND privilege_type = 'SELECT' AND grantee <> 0
    LOOP
        EXECUTE format('GRANT SELECT (tenant) ON %s TO %s', g.target, g.role);
    END LOOP;
END $$;

-- `publish` and `start` gain parameters, so they are made anew. A user's view, function or rule may be bound to an old
-- one, which Postgres then cannot drop. That one stays under a private name, and calls the new.
DO $$
DECLARE
    f record;
BEGIN
    FOR f IN SELECT oid::regprocedure AS signature, proname, proargnames, pg_get_function_arguments(oid) AS arguments
        FROM pg_proc WHERE pronamespace = 'postbus'::regnamespace AND proname IN ('publish', 'start')
            AND EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_proc'::regclass AND refobjid = pg_proc.oid)
    LOOP
        EXECUTE format('ALTER FUNCTION %s RENAME TO %I', f.signature, '_bound_' || f.proname);
        EXECUTE format('CREATE OR REPLACE FUNCTION postbus.%I(%s) RETURNS text LANGUAGE plpgsql AS %L',
            '_bound_' || f.proname, f.arguments,
            format('BEGIN RETURN postbus.%I(%s); END', f.proname, array_to_string(f.proargnames, ', ')));
        -- The rest of the revision expects to drop one of that name.
        EXECUTE format('CREATE FUNCTION postbus.%I(%s) RETURNS text RETURN NULL::text', f.proname, f.arguments);
    END LOOP;
END $$;
