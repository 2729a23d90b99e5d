-- Whose a message is. A task, and so its tree, has one tenant, and ids are unique across tenants.

-- The tenant of a message that names none: its task's, else its cause's. A start begins its task, so it takes no
-- tenant from a task that has its id.
CREATE FUNCTION postbus._inherited_tenant(p_id text, p_task_id text, p_caused_by text) RETURNS text
LANGUAGE plpgsql STABLE SET enable_nestloop = on SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN coalesce(
        (SELECT tenant FROM postbus._tasks WHERE task_id = p_task_id AND p_id <> 'postbus.start:' || p_task_id),
        (SELECT tenant FROM postbus.outbox WHERE message_id = p_caused_by), '');
END $$;

-- The tenant under which a message is stored. The planner inlines it, so most messages pay for no call.
CREATE FUNCTION postbus._tenant_of(tenant text, id text, task_id text, caused_by text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(tenant, CASE WHEN caused_by IS NULL AND (task_id IS NULL OR id = 'postbus.start:' || task_id) THEN ''
        ELSE postbus._inherited_tenant(id, task_id, caused_by) END)
$$;

-- The error for an id that is another tenant's. It tells nothing else of what has the id.
CREATE FUNCTION postbus._taken_by_another(p_id text, p_task_id text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT format('The %s is in use with another tenant, or with none. Nothing was published. Pass the tenant that it '
        'began with, or choose another id: ids are unique across tenants.',
        CASE WHEN p_id IS NULL OR p_id = 'postbus.start:' || p_task_id THEN 'task id ' || quote_literal(p_task_id)
            ELSE 'id ' || quote_literal(p_id) END)
$$;

-- The error for the first of these messages that is not of its task's tenant, or null.
CREATE FUNCTION postbus._foreign_task(p_messages postbus._outgoing[]) RETURNS text LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT postbus._taken_by_another(NULL, m.task_id) FROM unnest(p_messages) m
        WHERE postbus._opens_task(m.message_id, m.task_id, m.sender)
            AND (SELECT tenant FROM postbus._tasks t WHERE t.task_id = m.task_id) <> coalesce(
                m.tenant,
                -- It may have been stored just before another transaction opened the task.
                (SELECT tenant FROM postbus.outbox o WHERE o.message_id = m.message_id AND o.task_id || '' = m.task_id),
                postbus._tenant_of(NULL, m.message_id, m.task_id, m.caused_by))
        LIMIT 1);
END $$;

-- A tenant reads its errors, and workers are not for it. The failure's own column `worker` has the name.
CREATE FUNCTION postbus._worker_in_error(p_worker text, p_tenant text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE p_tenant WHEN '' THEN 'Worker ' || p_worker ELSE 'Its worker' END $$;
