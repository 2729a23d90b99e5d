-- What pruning, following, metrics and the doctor need, and the rights of each kind of role.

-- A publisher that adds to an existing task holds no row of it. This lock, shared and so no bar to any worker, is
-- how prune learns of one whose transaction is still open. The buckets bound the locks of a large transaction.
CREATE FUNCTION postbus._prune_bucket(p_task_id text) RETURNS integer LANGUAGE sql IMMUTABLE
AS $$ SELECT hashtext(p_task_id) & 1023 $$;

-- A BEFORE trigger fires even for a row that ON CONFLICT then skips.
CREATE FUNCTION postbus._hold_off_prune() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    IF EXISTS (SELECT FROM postbus._tasks WHERE task_id = NEW.task_id) THEN
        PERFORM pg_advisory_xact_lock_shared(hashtext('postbus.prune'), postbus._prune_bucket(NEW.task_id));
    END IF;
    -- If prune came first, a message opens the task anew, and a signal goes the way of the task's others.
    IF TG_TABLE_NAME = '_signals' THEN
        IF NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = NEW.task_id) THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER hold_off_prune BEFORE INSERT ON postbus._tasks
    FOR EACH ROW EXECUTE FUNCTION postbus._hold_off_prune();
CREATE TRIGGER hold_off_prune BEFORE INSERT ON postbus._signals
    FOR EACH ROW EXECUTE FUNCTION postbus._hold_off_prune();

-- The agents that have called ctx.history. Prune spares the history of their mailboxes that are still in use.
CREATE TABLE postbus._history_readers (agent text COLLATE "C" PRIMARY KEY);

-- How prune finds what belongs to no task.
CREATE INDEX usage_without_task ON postbus._usage (at) WHERE task_id IS NULL;
CREATE INDEX said_without_task ON postbus._said (message_id, said_at) WHERE task_id IS NULL;

-- One row, by which the sweepers take turns at retention.
CREATE TABLE postbus._retention (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    active_at timestamptz NOT NULL,         -- the last batch of a pass
    finished_at timestamptz NOT NULL        -- the end of the last whole pass
);

-- Outcomes are counted in sequences, which take no lock, cost no scan, and outlast pruning and replay.
CREATE SEQUENCE postbus._ended_completed;
CREATE SEQUENCE postbus._ended_failed;
CREATE SEQUENCE postbus._ended_cancelled;
CREATE SEQUENCE postbus._ended_timed_out;

CREATE FUNCTION postbus._count_outcome() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM nextval('postbus._ended_' || NEW.outcome);
    RETURN NULL;
END $$;
CREATE TRIGGER count_outcome AFTER UPDATE OF outcome ON postbus._tasks
    FOR EACH ROW WHEN (OLD.outcome IS NULL AND NEW.outcome IS NOT NULL) EXECUTE FUNCTION postbus._count_outcome();

-- {agent: [[topic, type], ...]}, as the worker's code declares them.
ALTER TABLE postbus._workers ADD COLUMN declares jsonb NOT NULL DEFAULT '{}';

-- Each set of subscriptions that a worker ever ran an agent with. An old worker that starts again adds no row,
-- so it does not pass for the newest code.
CREATE TABLE postbus._versions (
    agent text COLLATE "C",
    digest bytea,
    first_seen timestamptz NOT NULL,
    subscriptions jsonb NOT NULL,
    PRIMARY KEY (agent, digest)
);

CREATE FUNCTION postbus._note_versions() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._versions
    SELECT key, sha256(convert_to(value::text, 'UTF8')), postbus._now(), value FROM jsonb_each(NEW.declares)
    ORDER BY key ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER note_versions AFTER INSERT ON postbus._workers
    FOR EACH ROW EXECUTE FUNCTION postbus._note_versions();

-- Public, so that nobody's own scripts need name a private table. It runs with the rights of its caller.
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
            GRANT SELECT ON postbus._agents, postbus._subscriptions, postbus._prefix_lengths, postbus._commits,
                postbus.alembic_version TO %1$I;
            GRANT SELECT (task_id) ON postbus._tasks, postbus._withdrawn TO %1$I;
            GRANT SELECT (id, agent, state) ON postbus._deliveries TO %1$I;
            GRANT SELECT (%2$s) ON postbus.outbox TO %1$I$f$,
            role, (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
                WHERE attrelid = 'postbus.outbox'::regclass AND attnum > 0 AND NOT attisdropped AND attname <> 'payload'));
    ELSE
        EXECUTE format($f$
            GRANT %2$s ON ALL TABLES IN SCHEMA postbus TO %1$I;
            GRANT %3$s ON ALL SEQUENCES IN SCHEMA postbus TO %1$I;
            ALTER DEFAULT PRIVILEGES FOR ROLE %4$s IN SCHEMA postbus GRANT %2$s ON TABLES TO %1$I;
            ALTER DEFAULT PRIVILEGES FOR ROLE %4$s IN SCHEMA postbus GRANT %3$s ON SEQUENCES TO %1$I;
            REVOKE INSERT, UPDATE, DELETE ON postbus.alembic_version FROM %1$I$f$,
            role, v_rights, CASE access WHEN 'worker' THEN 'USAGE, SELECT' ELSE 'SELECT' END, v_owner);
    END IF;
END $$;
