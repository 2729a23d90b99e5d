-- The rights of each kind of role.

-- Grants a role one kind of access, with its caller's rights. Public, so that no user's script names a private table.
CREATE FUNCTION postbus.grant_access(role name, access text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_owner regrole := (SELECT relowner FROM pg_class WHERE oid = 'postbus.outbox'::regclass);
    v_rights text := CASE access WHEN 'worker' THEN 'SELECT, INSERT, UPDATE, DELETE' WHEN 'reader' THEN 'SELECT' END;
BEGIN
    IF (access IN ('worker', 'publisher', 'reader')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'postbus: there is no access %L; pass ''worker'', ''publisher'' or ''reader''.', access);
    ELSIF NOT pg_has_role(v_owner, 'USAGE') THEN    -- GRANT would only warn
        RAISE insufficient_privilege USING MESSAGE = format('postbus: only %s may grant access.', v_owner);
    ELSIF quote_ident(role)::regrole = v_owner THEN
        RETURN;
    END IF;
    EXECUTE format('GRANT USAGE ON SCHEMA postbus TO %I', role);
    -- For a database where PUBLIC may not call routines. Those that change anything run with their caller's rights.
    EXECUTE format('GRANT EXECUTE ON ALL ROUTINES IN SCHEMA postbus TO %I', role);
    EXECUTE format(
        'ALTER DEFAULT PRIVILEGES FOR ROLE %s IN SCHEMA postbus GRANT EXECUTE ON ROUTINES TO %I', v_owner, role);
    IF access = 'publisher' THEN
        EXECUTE format($f$
            GRANT INSERT ON postbus.outbox, postbus._deliveries, postbus._unrouted, postbus._withdrawn, postbus._tasks,
                postbus._signals, postbus._wakeups, postbus._stall_checks, postbus._commits TO %1$I;
            GRANT SELECT ON postbus._agents, postbus._subscribers, postbus._prefix_lengths, postbus._commits,
                postbus.alembic_version TO %1$I;
            GRANT SELECT (task_id) ON postbus._withdrawn TO %1$I;
            GRANT SELECT (task_id, tenant) ON postbus._tasks TO %1$I;
            GRANT SELECT (tenant) ON postbus._erasures TO %1$I;
            GRANT SELECT (id, agent, state) ON postbus._deliveries TO %1$I;
            GRANT SELECT (%2$s) ON postbus.outbox TO %1$I$f$,
            role, (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
                WHERE attrelid = 'postbus.outbox'::regclass AND attnum > 0 AND NOT attisdropped
                    AND attname <> 'payload'));
    ELSE
        EXECUTE format($f$
            GRANT %2$s ON ALL TABLES IN SCHEMA postbus TO %1$I;
            GRANT %3$s ON ALL SEQUENCES IN SCHEMA postbus TO %1$I;
            ALTER DEFAULT PRIVILEGES FOR ROLE %4$s IN SCHEMA postbus GRANT %2$s ON TABLES TO %1$I;
            ALTER DEFAULT PRIVILEGES FOR ROLE %4$s IN SCHEMA postbus GRANT %3$s ON SEQUENCES TO %1$I;
            REVOKE INSERT, UPDATE, DELETE ON postbus.alembic_version, postbus._tokens FROM %1$I$f$,
            role, v_rights, CASE access WHEN 'worker' THEN 'USAGE, SELECT' ELSE 'SELECT' END, v_owner);
    END IF;
END $$;
