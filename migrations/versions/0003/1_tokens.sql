-- The default privileges of a worker's role would let it make tokens until grant_access is called again.
CREATE TABLE postbus._tokens (
    name text COLLATE "C" PRIMARY KEY,
    digest bytea NOT NULL UNIQUE,
    access text NOT NULL CHECK (access IN ('read', 'write')),
    created_at timestamptz NOT NULL DEFAULT postbus._clock(),
    created_by text NOT NULL,
    tenant text COLLATE "C"
);
DO $$
DECLARE
    v_role regrole;
BEGIN
    FOR v_role IN SELECT DISTINCT grantee FROM pg_class, aclexplode(relacl)
        WHERE oid = 'postbus._tokens'::regclass AND grantee NOT IN (relowner, 0)
    LOOP
        EXECUTE format('REVOKE INSERT, UPDATE, DELETE ON postbus._tokens FROM %s', v_role);
    END LOOP;
END $$;
