-- Written by `make revision` from the schema's source. Do not edit.

SET LOCAL check_function_bodies = false;

DROP FUNCTION postbus._take_turn(text,integer,postbus._step_write[],postbus._finished[],postbus._unfinished[],bigint,integer,text[],timestamp with time zone[],bigint[],text[],integer);

DROP TYPE postbus._turn_row CASCADE;

DROP TYPE postbus._turn_notes CASCADE;

DROP FUNCTION postbus._mark_commit();

DROP FUNCTION postbus._take_sample();

DROP FUNCTION postbus._number_events(text);

DROP FUNCTION postbus._end_lease(bigint,bigint,postbus._finished[],postbus._unfinished[]);

DROP FUNCTION postbus._extend_lease(bigint,bigint,double precision);

DROP FUNCTION postbus._see_http_worker(text,text,jsonb);

DROP TRIGGER mirror_team_step ON postbus._steps;

DROP TRIGGER end_autogen_job ON postbus._tasks;

DROP FUNCTION postbus._chores_due();

DROP FUNCTION postbus._resync(text,integer,bigint[]);

DROP TYPE postbus._claimed CASCADE;

DROP FUNCTION postbus._finish_in_session(postbus._finished[]);

DROP FUNCTION postbus._finish(postbus._finished[]);

DROP FUNCTION postbus._halted(text,boolean);

DROP FUNCTION postbus._signal(text,text,text,text);

DROP FUNCTION postbus._store_steps(postbus._step_write[]);

DROP FUNCTION postbus._answer(text);

DROP TYPE postbus._task_effect CASCADE;

DROP FUNCTION postbus._end_task(text,text,text,text);

DROP FUNCTION postbus._subscribe(text,text,text);

DROP FUNCTION postbus._register(jsonb);

DROP FUNCTION postbus._event(text,json,text,text,text,integer,boolean);

DROP FUNCTION postbus._publish(postbus._message[]);

DROP FUNCTION postbus._relay(postbus._message[],boolean);

DROP FUNCTION postbus._recipients(text,text,text,text,text,text,text,text);

DROP INDEX postbus.tasks_by_deadline;

DROP INDEX postbus.unrouted_unchecked;

DROP INDEX postbus.deliveries_held;

DROP INDEX postbus.deliveries_priorities;

DROP INDEX postbus.deliveries_due;

DROP INDEX postbus.inbox_by_mailbox;

CREATE OR REPLACE VIEW postbus._revision_0003 AS SELECT;

CREATE OR REPLACE FUNCTION postbus._check_primary() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._step_key(p_message_id text, p_agent text, p_key text, p_name text) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT encode(substr(sha256(convert_to(concat_ws(E'\x1f', p_message_id, p_agent, p_key, p_name), 'UTF8')), 1, 16), 'hex')
$$;

CREATE OR REPLACE FUNCTION postbus._record_commit() RETURNS SETOF postbus._commits LANGUAGE plpgsql SET enable_seqscan = off AS $$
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

CREATE INDEX outbox_by_tenant ON postbus.outbox (tenant, position) WHERE tenant <> '';

CREATE INDEX inbox_by_mailbox ON postbus.inbox (agent, key, tenant, position) WHERE ordinal IS NOT NULL;

CREATE INDEX deliveries_due ON postbus._deliveries (agent, priority, (
    CASE WHEN tenant = '' AND NOT resumes THEN 0
        WHEN run_at > coalesce(lined_up_at, queued_at) THEN -1
        WHEN resumes THEN -2 - (hashtextextended(tenant, 0) & 4611686018427387903)
        ELSE 1 + (hashtextextended(tenant, 0) & 4611686018427387903) END
), run_at, id) WHERE state IN ('ready', 'waiting');

CREATE INDEX deliveries_unusual ON postbus._deliveries (priority)
    WHERE (priority <> 0 OR tenant <> '' OR resumes) AND state IN ('ready', 'waiting');

CREATE UNIQUE INDEX deliveries_held ON postbus._deliveries (agent, key, tenant) WHERE held;

CREATE INDEX deliveries_queued ON postbus._deliveries (agent, key, tenant, due_at NULLS FIRST, place)
    WHERE mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked');

CREATE INDEX withdrawn_by_halts ON postbus._withdrawn (agent, key) WHERE reason IN ('cancelled', 'timed_out', 'failed');

CREATE INDEX unrouted_unchecked ON postbus._unrouted (routing_version) WHERE NOT checked;

CREATE INDEX tasks_by_tenant ON postbus._tasks (tenant, created_at) WHERE tenant <> '';

CREATE INDEX tasks_by_deadline ON postbus._tasks (deadline) WHERE deadline IS NOT NULL AND NOT deadline_is_over;

CREATE INDEX tasks_halting ON postbus._tasks (halted_by) WHERE ending = 'halting';

CREATE INDEX tasks_by_parent ON postbus._tasks (parent_id, created_at) WHERE parent_id IS NOT NULL;

CREATE INDEX tasks_open_children ON postbus._tasks (parent_id) WHERE parent_id IS NOT NULL AND outcome IS NULL;

CREATE INDEX tasks_unhalted_children ON postbus._tasks (parent_id) WHERE parent_id IS NOT NULL AND halt IS NULL;

CREATE INDEX tasks_ending_children ON postbus._tasks (parent_id) WHERE parent_id IS NOT NULL AND ending IS NOT NULL;

CREATE UNIQUE INDEX undos_of_steps ON postbus._undos (delivery_id, name) WHERE dropped_step IS NULL;

CREATE INDEX undos_by_task ON postbus._undos (task_id, id);

CREATE INDEX usage_by_tenant ON postbus._usage (tenant, at);

CREATE INDEX usage_unpriced ON postbus._usage (task_id, model) WHERE cost IS NULL;

CREATE INDEX task_log_by_tenant ON postbus._task_log (tenant) WHERE tenant <> '';

CREATE INDEX task_log_by_task ON postbus._task_log (task_id) WHERE task_id IS NOT NULL;

CREATE INDEX task_log_by_age ON postbus._task_log (at);

CREATE INDEX task_log_forks ON postbus._task_log (task_id) WHERE event = 'forked';

CREATE INDEX steps_questions ON postbus._steps (task_id, awaits) WHERE question IS NOT NULL;

CREATE INDEX awaited_by_task ON postbus._awaited (task_id);

CREATE INDEX signals_for_one_wait ON postbus._signals (wait_id) WHERE wait_id IS NOT NULL AND taken_at IS NULL;

CREATE INDEX signals_by_age ON postbus._signals (sent_at) WHERE actor IS NOT NULL;

CREATE TABLE postbus._tenant_starts (
    agent text COLLATE "C",
    tenant text COLLATE "C",
    at timestamptz,
    count integer NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (agent, tenant, at, id)
) WITH (vacuum_truncate = false);

CREATE INDEX tenant_starts_by_age ON postbus._tenant_starts (agent, at) WHERE count > 0;

CREATE TYPE postbus._commit_notes AS (
    next_in float8, refused bigint[], waits postbus._step_state[], paused text[],
    swept_at timestamptz,                   -- when the claim was made, if it passed over no row that it could have had
    halted bigint[],                        -- the tokens of runs that must stop: see _store_steps
    turns text                              -- JSON, if tenants took turns: where the next claim goes on
);

CREATE TYPE postbus._claimed AS (
    id bigint, token bigint, mailbox integer, agent text, key text, type text, message_id text, task_id text,
    attempts integer, runs integer, crashes smallint, priority smallint, wants_reply boolean, after_end boolean,
    topic text, message_key text, sender text, depth integer, payload text,
    ordinal bigint, state text, state_is_large boolean, run_at timestamptz, trace text, untyped boolean,
    unchecked text, stopping boolean, tenant text,
    notes postbus._commit_notes             -- only in the last row of an exchange, which has nothing else
);

CREATE OR REPLACE FUNCTION postbus._inherited_tenant(p_id text, p_task_id text, p_caused_by text) RETURNS text
LANGUAGE plpgsql STABLE SET enable_nestloop = on SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN coalesce(
        (SELECT tenant FROM postbus._tasks WHERE task_id = p_task_id AND p_id <> 'postbus.start:' || p_task_id),
        (SELECT tenant FROM postbus.outbox WHERE message_id = p_caused_by), '');
END $$;

CREATE OR REPLACE FUNCTION postbus._tenant_of(tenant text, id text, task_id text, caused_by text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT coalesce(tenant, CASE WHEN caused_by IS NULL AND (task_id IS NULL OR id = 'postbus.start:' || task_id) THEN ''
        ELSE postbus._inherited_tenant(id, task_id, caused_by) END)
$$;

CREATE OR REPLACE FUNCTION postbus._taken_by_another(p_id text, p_task_id text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT format('The %s is in use with another tenant, or with none. Nothing was published. Pass the tenant that it '
        'began with, or choose another id: ids are unique across tenants.',
        CASE WHEN p_id IS NULL OR p_id = 'postbus.start:' || p_task_id THEN 'task id ' || quote_literal(p_task_id)
            ELSE 'id ' || quote_literal(p_id) END)
$$;

CREATE OR REPLACE FUNCTION postbus._foreign_task(p_messages postbus._outgoing[]) RETURNS text LANGUAGE plpgsql STABLE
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

CREATE OR REPLACE FUNCTION postbus._worker_in_error(p_worker text, p_tenant text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE p_tenant WHEN '' THEN 'Worker ' || p_worker ELSE 'Its worker' END $$;

CREATE TABLE postbus._erasures (
    tenant text COLLATE "C" PRIMARY KEY,
    id uuid NOT NULL DEFAULT gen_random_uuid(),     -- tells it from a later erase of the same name
    counts jsonb NOT NULL                   -- of what is deleted so far
) WITH (fillfactor = 30, vacuum_truncate = false);

CREATE OR REPLACE VIEW postbus._barred_tenants AS SELECT tenant FROM postbus._erasures;

CREATE OR REPLACE FUNCTION postbus._being_erased(p_tenants text[]) RETURNS text LANGUAGE plpgsql STABLE SET jit = off AS $$
BEGIN
    RETURN (
        SELECT format('The tenant %L is being erased. Nothing was published. Once that has finished, the name is a new, '
            'empty tenant. If the erase was interrupted, run `postbus erase` again.', tenant)
        FROM postbus._erasures WHERE tenant = ANY (p_tenants) LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION postbus._refuse_erased(p_tenants text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_error text := postbus._being_erased(p_tenants);
BEGIN
    IF v_error IS NOT NULL THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = v_error;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._hold_off_erase(p_tenant text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF p_tenant = '' THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM postbus._barred_tenants WHERE tenant = p_tenant) THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = format('The tenant %L is being erased, so nothing more is '
            'stored for it. If the erase was interrupted, run `postbus erase` again.', p_tenant);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._was_erased(p_message_id text, p_tenant text) RETURNS boolean LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    IF EXISTS (SELECT FROM postbus.outbox WHERE message_id = p_message_id AND tenant || '' = p_tenant) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM postbus._erasures WHERE tenant = p_tenant) OR EXISTS (
        SELECT FROM postbus._task_log WHERE CASE event WHEN 'erased' THEN detail::json ->> 'tenant' = p_tenant END);
END $$;

CREATE OR REPLACE FUNCTION postbus._find_rows(p_table text, p_tenant text, p_most integer, OUT places tid[]) LANGUAGE plpgsql
SET jit = off AS $$
BEGIN
    EXECUTE format('SELECT array(SELECT ctid FROM postbus.%I WHERE tenant = $1 AND tenant <> '''' LIMIT $2)', p_table)
    INTO places USING p_tenant, p_most;
END $$;

CREATE OR REPLACE FUNCTION postbus._delete_rows(p_table text, p_tenant text, p_places tid[], OUT deleted bigint) LANGUAGE plpgsql
AS $$
BEGIN
    EXECUTE format('DELETE FROM postbus.%I WHERE ctid = ANY ($2) AND tenant || '''' = $1', p_table)
    USING p_tenant, p_places;
    GET DIAGNOSTICS deleted = ROW_COUNT;
END $$;

CREATE OR REPLACE FUNCTION postbus._agent_for(p_name text, p_type text) RETURNS SETOF postbus._agents LANGUAGE sql STABLE AS $$
    SELECT * FROM postbus._agents WHERE name = p_name AND (p_type = ANY (types) OR '*' = ANY (types))
$$;

CREATE OR REPLACE FUNCTION postbus._routes(p_type text, p_topic text, p_recipient text)
RETURNS TABLE (agent text, per text, instance text, counts boolean) LANGUAGE sql STABLE AS $$
    SELECT s.agent, a.per, s.key, s.counts
    FROM (
        SELECT p_recipient COLLATE "C" AS agent, NULL AS key, true AS counts WHERE p_recipient IS NOT NULL
        UNION ALL
        SELECT agent, key, topic <> '*' FROM postbus._subscribers
        WHERE p_recipient IS NULL AND coalesce(type, p_type) = p_type AND topic = ANY (p_topic || array(
            SELECT left(p_topic, length) || '*' FROM postbus._prefix_lengths WHERE length <= length(p_topic)))
    ) s CROSS JOIN LATERAL (SELECT per FROM postbus._agent_for(s.agent, p_type) OFFSET 0) a
$$;

CREATE OR REPLACE FUNCTION postbus._instance(per text, named text, key text, task_id text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$
    SELECT CASE per WHEN 'key' THEN coalesce(named, key) WHEN 'task' THEN coalesce(named, task_id, key) ELSE key END
$$;

CREATE OR REPLACE FUNCTION postbus._is_own_publish(
    agent text, per text, key text, id text, task_id text, recipient text, sender text, sender_key text
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (agent = sender AND key = sender_key AND per IS NOT NULL AND recipient IS NULL
        AND id IS DISTINCT FROM 'postbus.start:' || task_id) IS TRUE
$$;

CREATE OR REPLACE FUNCTION postbus._recipients(
    p_id text, p_type text, p_topic text, p_key text, p_task_id text, p_recipient text, p_sender text, p_sender_key text
) RETURNS TABLE (agent text, key text, has_mailbox boolean, counts boolean) LANGUAGE sql STABLE AS $$
    SELECT agent, key, per IS NOT NULL, bool_or(counts)
    FROM (
        SELECT *, postbus._instance(per, instance, p_key, p_task_id) COLLATE "C" AS key
        FROM postbus._routes(p_type, p_topic, p_recipient)) r
    WHERE NOT postbus._is_own_publish(agent, per, key, p_id, p_task_id, p_recipient, p_sender, p_sender_key)
    GROUP BY agent, key, per
$$;

CREATE OR REPLACE FUNCTION postbus._deliver_late(
    p_message_ids text[], p_agent text, p_seen_before boolean, OUT delivered bigint, OUT matched text[]
) LANGUAGE plpgsql SET enable_nestloop = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
BEGIN
    WITH routed AS (
        SELECT m.position, m.message_id, m.task_id, m.type, m.priority, m.after_end, m.wants_reply, m.due_at, m.tenant,
            r.*
        FROM postbus.outbox m,
            postbus._recipients(m.message_id, m.type, m.topic, m.key, m.task_id, m.recipient, m.sender, m.sender_key) r
        WHERE m.message_id = ANY (p_message_ids) AND m.dropped IS NULL AND r.agent = coalesce(p_agent, r.agent)
    ), had AS (
        -- One snapshot sees a delivery in exactly one of the three tables.
        SELECT message_id, agent, key FROM postbus.inbox WHERE p_seen_before AND message_id = ANY (p_message_ids)
        UNION ALL
        SELECT message_id, agent, key FROM postbus._withdrawn WHERE p_seen_before AND message_id = ANY (p_message_ids)
        UNION ALL
        SELECT message_id, agent, key FROM postbus._deliveries
        WHERE p_seen_before AND agent = ANY (array(SELECT DISTINCT agent FROM routed))
    ), added AS (
        INSERT INTO postbus._deliveries (
            message_id, task_id, agent, tenant, key, type, mailbox, priority, after_end, wants_reply,
            place, queued_at, due_at, run_at, state)
        SELECT message_id, task_id, agent, tenant, key, type,
            CASE WHEN has_mailbox THEN postbus._mailbox(agent, tenant, key) END, priority, after_end, wants_reply,
            position, v_now, CASE WHEN due_at > v_now THEN due_at END, greatest(due_at, v_now), 'ready'
        FROM routed r
        WHERE NOT EXISTS (SELECT FROM had h WHERE (h.message_id, h.agent, h.key) = (r.message_id, r.agent, r.key))
        ORDER BY greatest(due_at, v_now), position
        RETURNING postbus._notify(agent, 1)
    )
    SELECT (SELECT count(*) FROM added), array(SELECT DISTINCT message_id FROM routed WHERE counts)
    INTO delivered, matched;
END $$;

CREATE OR REPLACE FUNCTION postbus._missed_mail(p_agent text) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._unrouted
    WHERE NOT checked AND routing_version < (SELECT routing_version FROM postbus._agents WHERE name = p_agent)
    ORDER BY routing_version LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._catch_up(p_agent text) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    IF pg_try_advisory_xact_lock(hashtext('postbus.routing'), 0) THEN
        PERFORM postbus._route_unrouted();
    END IF;
    RETURN NOT EXISTS (SELECT FROM postbus._missed_mail(p_agent));
END $$;

CREATE OR REPLACE FUNCTION postbus._register_agents(p_agents jsonb) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    a record;
    v_before postbus._agents;
    v_changed text[] := '{}';
BEGIN
    PERFORM postbus._lock_routing();
    FOR a IN SELECT * FROM jsonb_to_recordset(p_agents) AS (
        name text, per text, types text[], holds boolean, concurrency integer, rate_count integer,
        rate_period float8, tenant_concurrency integer, tenant_rate_count integer, tenant_rate_period float8,
        subscriptions jsonb)
    LOOP
        SELECT * INTO v_before FROM postbus._agents WHERE name = a.name;
        IF FOUND AND v_before.per IS DISTINCT FROM a.per
            AND EXISTS (SELECT FROM postbus._deliveries WHERE agent = a.name AND state <> 'dead')
        THEN
            RAISE EXCEPTION USING ERRCODE = 'PB001', MESSAGE = format(
                'Agent %L had %s and now has %s, but unfinished deliveries are addressed the old way. '
                'Let the old code finish them, or give the agent a new name=.', a.name,
                coalesce('state per ' || v_before.per, 'no state'), coalesce('state per ' || a.per, 'no state'));
        END IF;
        INSERT INTO postbus._agents AS old (
            name, per, types, holds_on_dead_letter, concurrency, rate_count, rate_period,
            tenant_concurrency, tenant_rate_count, tenant_rate_period)
        VALUES (a.name, a.per, a.types, a.holds, a.concurrency, a.rate_count, make_interval(secs => a.rate_period),
            a.tenant_concurrency, a.tenant_rate_count, make_interval(secs => a.tenant_rate_period))
        ON CONFLICT (name) DO UPDATE SET
            per = excluded.per, types = array(SELECT unnest(old.types) UNION SELECT unnest(excluded.types)),
            holds_on_dead_letter = excluded.holds_on_dead_letter, concurrency = excluded.concurrency,
            rate_count = excluded.rate_count, rate_period = excluded.rate_period,
            tenant_concurrency = excluded.tenant_concurrency, tenant_rate_count = excluded.tenant_rate_count,
            tenant_rate_period = excluded.tenant_rate_period;
        INSERT INTO postbus._subscribers (topic, type, agent)
        SELECT s ->> 0, s ->> 1, a.name FROM jsonb_array_elements(a.subscriptions) s ON CONFLICT DO NOTHING;
        IF FOUND OR (v_before.types @> a.types) IS NOT TRUE THEN
            v_changed := v_changed || a.types;
            UPDATE postbus._agents SET routing_version = DEFAULT WHERE name = a.name;
        END IF;
    END LOOP;
    IF '*' = ANY (v_changed) THEN
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted));
    ELSE
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted WHERE type = ANY (v_changed)));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._add_subscription(p_topic text, p_agent text, p_key text) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM postbus._lock_routing();
    INSERT INTO postbus._subscribers (topic, agent, key) VALUES (p_topic, p_agent, p_key) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        UPDATE postbus._agents SET routing_version = DEFAULT WHERE name = p_agent;
    END IF;
    IF right(p_topic, 1) = '*' THEN
        PERFORM postbus._route_again(array(
            SELECT message_id FROM postbus._unrouted WHERE starts_with(topic, left(p_topic, -1))));
    ELSE
        PERFORM postbus._route_again(array(SELECT message_id FROM postbus._unrouted WHERE topic = p_topic));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._mailbox(agent text, tenant text, key text) RETURNS integer LANGUAGE sql IMMUTABLE
AS $$ SELECT hashtext(tenant || agent || '/' || key) $$;

CREATE OR REPLACE FUNCTION postbus._mailbox_head(p_agent text, p_tenant text, p_key text, p_now timestamptz)
RETURNS TABLE (id bigint, state text) LANGUAGE sql STABLE AS $$
    SELECT id, state FROM (
        (SELECT id, state, timestamptz '-infinity' AS due_at, queued_at, place FROM postbus._deliveries
         WHERE agent = p_agent AND tenant = p_tenant AND key = p_key AND held)
        UNION ALL
        (SELECT id, state, due_at, queued_at, place FROM postbus._deliveries
         WHERE agent = p_agent AND tenant = p_tenant AND key = p_key
             AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
         ORDER BY due_at NULLS FIRST, place LIMIT 1)
        UNION ALL
        (SELECT id, state, due_at, queued_at, place FROM postbus._deliveries
         WHERE agent = p_agent AND tenant = p_tenant AND key = p_key
            AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked') AND due_at <= p_now
         ORDER BY due_at NULLS FIRST, place LIMIT 1)
    ) firsts
    WHERE due_at IS NULL OR due_at <= p_now OR state = 'parked'    -- parked: due once, should the clock step back
    ORDER BY coalesce(due_at, queued_at), place LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._is_head(p_id bigint, p_agent text, p_tenant text, p_key text, p_now timestamptz)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._mailbox_head(p_agent, p_tenant, p_key, p_now) WHERE id = p_id);
END $$;

CREATE OR REPLACE FUNCTION postbus._mailbox_queue(p_agent text, p_tenant text, p_key text) RETURNS TABLE (id bigint)
LANGUAGE sql STABLE AS $$
    SELECT id FROM postbus._deliveries
    WHERE agent = p_agent AND tenant = p_tenant AND key = p_key
        AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
    ORDER BY due_at NULLS FIRST, place LIMIT 2
$$;

CREATE OR REPLACE FUNCTION postbus._parked_in(p_mailbox integer) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._deliveries WHERE mailbox = p_mailbox AND state = 'parked' ORDER BY mailbox LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._wake_heads(p_agents text[], p_tenants text[], p_keys text[]) RETURNS bigint[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_heads bigint[];
BEGIN
    SELECT array_agg(h.id) INTO v_heads
    FROM unnest(p_agents, p_tenants, p_keys) m (agent, tenant, key),
        postbus._mailbox_head(m.agent, m.tenant, m.key, v_now) h
    WHERE h.state = 'parked';
    IF v_heads IS NOT NULL THEN
        UPDATE postbus._deliveries SET state = 'ready', run_at = greatest(v_now, due_at), lined_up_at = v_now
        WHERE id = ANY (v_heads);
    END IF;
    RETURN v_heads;
END $$;

CREATE OR REPLACE FUNCTION postbus._notify_unclaimed(p_ids bigint[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM postbus._notify(agent, count(*))
    FROM postbus._deliveries WHERE id = ANY (p_ids) AND token IS NULL GROUP BY agent;
END $$;

CREATE OR REPLACE FUNCTION postbus._ancestors_under(p_parent_id text) RETURNS text[] LANGUAGE plpgsql STRICT
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_line text[] := (SELECT ancestors || task_id FROM postbus._tasks WHERE task_id = p_parent_id);
BEGIN
    IF cardinality(v_line) > 50 THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = format(
            'A child of task %L would have more than 50 ancestors, so tasks may be starting each other for ever. '
            'Nothing was published. If a task is meant to start its successor, pass detached=True to ctx.start, '
            'and replay.', p_parent_id);
    END IF;
    RETURN v_line;
END $$;

CREATE OR REPLACE FUNCTION postbus._subtree(p_task_id text) RETURNS TABLE (task_id text) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE tree (task_id) AS (
        SELECT p_task_id COLLATE "C"
        UNION ALL
        SELECT unnest(array(SELECT c.task_id FROM postbus._tasks c WHERE c.parent_id = tree.task_id)) FROM tree
    )
    SELECT task_id FROM tree
$$;

CREATE OR REPLACE FUNCTION postbus._has_outstanding(p_task_id text) RETURNS boolean LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._subtree(p_task_id) t
        WHERE (SELECT true FROM postbus._deliveries d WHERE d.task_id = t.task_id AND state || '' <> 'dead' LIMIT 1));
END $$;

CREATE OR REPLACE FUNCTION postbus._open_child(p_task_id text) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._tasks WHERE parent_id = p_task_id AND outcome IS NULL LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._pauses(t postbus._tasks) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT t.paused_by_hand OR t.over_budget OR t.lacks_price OR t.loop_found IS NOT NULL $$;

CREATE OR REPLACE FUNCTION postbus._is_overdue(t postbus._tasks, p_now timestamptz) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT (t.deadline <= p_now) IS TRUE AND NOT t.deadline_is_over $$;

CREATE OR REPLACE FUNCTION postbus._pausing(p_task_ids text[]) RETURNS text LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT task_id FROM postbus._tasks t WHERE task_id = ANY (p_task_ids) AND postbus._pauses(t)
        ORDER BY array_position(p_task_ids, task_id) LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION postbus._is_paused(t postbus._tasks) RETURNS boolean LANGUAGE sql STABLE
AS $$ SELECT postbus._pauses(t) OR t.ancestors IS NOT NULL AND postbus._pausing(t.ancestors) IS NOT NULL $$;

CREATE OR REPLACE FUNCTION postbus._bars(t postbus._tasks, p_now timestamptz) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT t.halt IS NOT NULL OR postbus._pauses(t) OR postbus._is_overdue(t, p_now) $$;

CREATE OR REPLACE FUNCTION postbus._ancestor_bars(p_ancestors text[], p_now timestamptz) RETURNS boolean LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._tasks t
        WHERE task_id = ANY (p_ancestors) AND (postbus._bars(t, p_now) OR outcome = 'failed'));
END $$;

CREATE OR REPLACE FUNCTION postbus._bars_claims(t postbus._tasks, p_now timestamptz) RETURNS boolean LANGUAGE sql STABLE
AS $$ SELECT postbus._bars(t, p_now) OR t.ancestors IS NOT NULL AND postbus._ancestor_bars(t.ancestors, p_now) $$;

CREATE OR REPLACE FUNCTION postbus._paused_since(p_task_ids text[]) RETURNS timestamptz LANGUAGE plpgsql STABLE STRICT
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT min(paused_at) FROM postbus._tasks WHERE task_id = ANY (p_task_ids));
END $$;

CREATE OR REPLACE FUNCTION postbus._time_is_up(s postbus._steps, p_now timestamptz) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN (s.wake_at <= p_now) IS NOT TRUE THEN false WHEN s.kind NOT IN ('ask', 'join') THEN true
        ELSE (s.wake_at > (SELECT postbus._paused_since(ancestors || task_id) FROM postbus._tasks
            WHERE task_id = s.task_id)) IS NOT TRUE END
$$;

CREATE OR REPLACE FUNCTION postbus._put_off_time_outs(t postbus._tasks, p_subtree text[], p_now timestamptz) RETURNS void
LANGUAGE plpgsql SET enable_nestloop = on AS $$
BEGIN
    UPDATE postbus._steps s SET wake_at = wake_at + greatest(interval '0', least(p_now, (
            SELECT postbus._paused_since(array_remove(ancestors || task_id, t.task_id)) FROM postbus._tasks
            WHERE task_id = s.task_id)) - greatest(t.paused_at, s.started_at))
    WHERE delivery_id = ANY (array(SELECT id FROM postbus._deliveries WHERE task_id = ANY (p_subtree)))
        AND kind IN ('ask', 'join') AND status || '' = 'waiting' AND wake_at > t.paused_at;
END $$;

CREATE OR REPLACE FUNCTION postbus._apply_pause(p_task_id text) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_subtree text[];
    v_ids bigint[];
    t postbus._tasks;
BEGIN
    SELECT * INTO t FROM postbus._tasks WHERE task_id = p_task_id;
    IF postbus._pauses(t) THEN
        IF t.paused_at IS NULL THEN
            UPDATE postbus._tasks SET paused_at = v_now WHERE task_id = p_task_id;
            -- Every worker: one may be claiming a delivery of this task right now, unseen.
            PERFORM postbus._request_recheck(array(SELECT name FROM postbus._workers));
        END IF;
        RETURN true;
    END IF;
    v_subtree := array(SELECT task_id FROM postbus._subtree(p_task_id));
    IF t.paused_at IS NOT NULL THEN
        PERFORM postbus._put_off_time_outs(t, v_subtree, v_now);
        UPDATE postbus._tasks SET paused_at = NULL WHERE task_id = p_task_id;
    END IF;
    -- A claim sets aside again what another pause still holds.
    WITH resumed AS (
        UPDATE postbus._deliveries SET state = 'ready', run_at = v_now
        WHERE task_id = ANY (v_subtree) AND state = 'paused' RETURNING id
    )
    SELECT array_agg(id) INTO v_ids FROM resumed;
    PERFORM postbus._notify_unclaimed(v_ids);
    RETURN postbus._is_paused(t);
END $$;

CREATE OR REPLACE FUNCTION postbus._count_messages(p_task_id text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT 1 + count(*) FROM postbus.outbox
    WHERE task_id = ANY (array(SELECT task_id FROM postbus._subtree(p_task_id)))
        AND sender <> 'postbus' AND message_id <> 'postbus.start:' || p_task_id
$$;

CREATE TYPE postbus._bill AS (
    tenant text, task_id text, agent text, key text, started_at timestamptz,
    charges text                            -- JSON: a list of the Charge of _model/rows.py
);

CREATE OR REPLACE FUNCTION postbus._store_charges(p_bills postbus._bill[]) RETURNS postbus._usage[] LANGUAGE plpgsql STRICT
SET plan_cache_mode = force_generic_plan SET enable_nestloop = on SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_stored postbus._usage[];
BEGIN
    -- _set_price waits for this, and so finds every call that did not see its price.
    PERFORM pg_advisory_xact_lock_shared(hashtext('postbus.prices'), 0);
    WITH stored AS (
        INSERT INTO postbus._usage AS u (
            at, tenant, task_id, agent, key, step, model, answered_as, input_tokens, output_tokens, tokens, cost)
        -- A worker knows the bus's clock only as of its last heartbeat, so the time is kept within the run.
        SELECT least(greatest(coalesce(c.at, v_now), b.started_at), v_now), b.tenant, b.task_id, b.agent, b.key, c.step,
            c.model, c.answered_as, c.input_tokens, c.output_tokens, c.tokens, coalesce(
                (SELECT postbus._cost_at(p, c.input_tokens, c.output_tokens) FROM postbus._prices p
                 WHERE p.model IN (c.answered_as, c.model) ORDER BY p.model = c.model LIMIT 1),
                c.cost)
        FROM unnest(p_bills) b, json_to_recordset(b.charges::json) c (
            at timestamptz, step text, model text, answered_as text, input_tokens bigint, output_tokens bigint,
            tokens bigint, cost numeric)
        RETURNING u
    )
    SELECT array_agg(u) INTO v_stored FROM stored;
    RETURN v_stored;
END $$;

CREATE OR REPLACE FUNCTION postbus._charge(p_task_ids text[], p_messages integer[], p_spent postbus._usage[]) RETURNS text[]
LANGUAGE plpgsql SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    c record;
    v_over boolean;
    v_paused text[];
BEGIN
    IF p_spent IS NULL THEN
        IF (0 < ANY (p_messages)) IS NOT TRUE THEN
            RETURN NULL;
        ELSIF NOT EXISTS (
            SELECT FROM postbus._tasks
            WHERE task_id = ANY (p_task_ids) AND (max_messages IS NOT NULL OR ancestors IS NOT NULL))
        THEN
            RETURN NULL;
        END IF;
    END IF;
    FOR c IN
        SELECT payer, array_agg(DISTINCT u.task_id) AS spenders, sum(messages) AS messages, sum(tokens) AS tokens,
            coalesce(sum(cost), 0) AS cost, min(model) FILTER (WHERE cost IS NULL) AS unpriced_model
        FROM (
            SELECT task_id, 0 AS messages, tokens, cost, model FROM unnest(p_spent)
            UNION ALL
            SELECT task_id, messages, 0, 0, NULL FROM unnest(p_task_ids, p_messages) m (task_id, messages)
            WHERE messages > 0
        ) u, unnest((SELECT t.ancestors || t.task_id FROM postbus._tasks t WHERE t.task_id = u.task_id)) payer
        WHERE messages = 0 OR (SELECT t.max_messages FROM postbus._tasks t WHERE t.task_id = payer) IS NOT NULL
        GROUP BY payer ORDER BY payer
    LOOP
        UPDATE postbus._tasks SET spent_messages = spent_messages + c.messages,
            spent_tokens = spent_tokens + c.tokens, spent_cost = spent_cost + c.cost,
            unpriced_model = coalesce(unpriced_model, c.unpriced_model)
        WHERE task_id = c.payer RETURNING over_budget OR lacks_price INTO v_over;
        IF v_over AND postbus._apply_pause(c.payer) THEN
            v_paused := v_paused || c.spenders;
        END IF;
    END LOOP;
    RETURN v_paused;
END $$;

CREATE OR REPLACE FUNCTION postbus._is_own_write(p_xmin xid) RETURNS boolean LANGUAGE sql STRICT AS $$
    SELECT pg_xact_status((own + ((p_xmin::text::bigint - own) << 32 >> 32))::text::xid8) = 'in progress'
    FROM CAST(pg_current_xact_id()::text AS bigint) own
$$;

CREATE OR REPLACE FUNCTION postbus._start_late(p_task_id text, s jsonb) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_at timestamptz;
    v_ancestors text[];
    t postbus._tasks;
BEGIN
    SELECT published_at INTO v_at FROM postbus.outbox WHERE message_id = 'postbus.start:' || p_task_id
        AND CASE WHEN published_at >= transaction_timestamp() + postbus._skipped() THEN postbus._is_own_write(xmin) END;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    v_ancestors := postbus._ancestors_under(s ->> 'parent');
    UPDATE postbus._tasks SET
        deadline = coalesce((s ->> 'deadline_at')::timestamptz,
            v_at + make_interval(secs => (s ->> 'deadline')::float8)),
        max_messages = coalesce((s ->> 'messages')::bigint, max_messages),
        max_tokens = coalesce((s ->> 'tokens')::bigint, max_tokens),
        max_cost = coalesce((s ->> 'cost')::numeric, max_cost),
        spent_messages = postbus._count_messages(task_id), parent_id = s ->> 'parent', ancestors = v_ancestors
    WHERE task_id = p_task_id RETURNING * INTO t;
    IF p_task_id = ANY (v_ancestors) THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = format(
            'The task id %L is that of this task or an ancestor, so it cannot be a child. Nothing was published. '
            'Pass another task_id, or none.', p_task_id);
    ELSIF v_ancestors IS NOT NULL THEN
        UPDATE postbus._tasks SET ancestors = v_ancestors || ancestors
        WHERE task_id = ANY (array(SELECT task_id FROM postbus._subtree(p_task_id))) AND task_id <> p_task_id;
        UPDATE postbus._tasks SET spent_tokens = spent_tokens + t.spent_tokens, spent_cost = spent_cost + t.spent_cost,
            unpriced_model = coalesce(unpriced_model, t.unpriced_model)
        WHERE task_id = ANY (v_ancestors) AND (t.spent_tokens > 0 OR t.spent_cost > 0);
    END IF;
    PERFORM postbus._apply_pause(task_id) FROM postbus._tasks l
    WHERE task_id = ANY (v_ancestors || p_task_id) AND (postbus._pauses(l) OR paused_at IS NOT NULL);
END $$;

CREATE OR REPLACE FUNCTION postbus._open_tasks(p_messages postbus._outgoing[], p_now timestamptz) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_opened text[];
    v_conflict text;
BEGIN
    WITH opened AS (
        INSERT INTO postbus._tasks (
            task_id, key, created_at, deadline, max_messages, max_tokens, max_cost, idle_outcome, parent_id, ancestors,
            tenant)
        SELECT m.task_id, m.key, p_now,
            coalesce((s ->> 'deadline_at')::timestamptz, p_now + make_interval(secs => (s ->> 'deadline')::float8)),
            (s ->> 'messages')::bigint, (s ->> 'tokens')::bigint, (s ->> 'cost')::numeric, s ->> 'idle_outcome',
            s ->> 'parent', postbus._ancestors_under(s ->> 'parent'),
            postbus._tenant_of(m.tenant, m.message_id, m.task_id, m.caused_by)
        FROM unnest(p_messages) WITH ORDINALITY m, CAST(m.settings AS jsonb) s
        WHERE postbus._opens_task(m.message_id, m.task_id, m.sender)
            AND m.task_id = (SELECT o.task_id FROM postbus.outbox o WHERE o.message_id = m.message_id)
        ORDER BY m.task_id, nullif(s - 'untyped' - 'checked' - 'origin', '{}') IS NULL, m.ordinality
        ON CONFLICT DO NOTHING RETURNING task_id
    )
    SELECT array(SELECT task_id FROM opened) INTO v_opened;
    IF cardinality(v_opened) < cardinality(p_messages) THEN
        v_conflict := postbus._foreign_task(p_messages);
        IF v_conflict IS NOT NULL THEN
            RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = v_conflict;
        END IF;
        PERFORM postbus._start_late(m.task_id, s) FROM unnest(p_messages) m, CAST(m.settings AS jsonb) s
        WHERE m.message_id = 'postbus.start:' || m.task_id AND s ?| '{deadline,deadline_at,messages,tokens,cost,parent}'
            AND m.task_id NOT IN (SELECT unnest(v_opened))
            AND p_now = (SELECT o.published_at FROM postbus.outbox o WHERE o.message_id = m.message_id);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._set_outcome(p_task_id text, p_outcome text, p_result text, p_error text) RETURNS boolean
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_parent_id text;
BEGIN
    UPDATE postbus._tasks SET outcome = p_outcome, result = p_result, error = p_error, finished_at = postbus._clock()
    WHERE task_id = p_task_id AND outcome IS NULL RETURNING parent_id INTO v_parent_id;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF p_outcome = 'failed' THEN
        IF EXISTS (SELECT FROM postbus._undos WHERE task_id = p_task_id) THEN
            PERFORM postbus._halt_tasks(ARRAY[p_task_id], 'failed', p_task_id);
        ELSIF EXISTS (SELECT FROM postbus._tasks WHERE parent_id = p_task_id) THEN
            UPDATE postbus._tasks SET ending = 'halting', halted_by = task_id WHERE task_id = p_task_id;
        END IF;
    END IF;
    -- For the joins that wait for it, and for a parent that may now be stalled.
    IF v_parent_id IS NOT NULL OR EXISTS (SELECT FROM postbus._awaited WHERE task_id = p_task_id) THEN
        INSERT INTO postbus._stall_checks (task_id) SELECT unnest(array_remove(ARRAY[p_task_id, v_parent_id], NULL));
        PERFORM pg_notify('postbus_answers', '');
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION postbus._spare_messages(p_task_id text, p_message_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT halt FROM postbus._tasks WHERE task_id = p_task_id) = 'failed' THEN
        UPDATE postbus.outbox SET after_end = true WHERE message_id = ANY (p_message_ids) AND task_id || '' = p_task_id;
        UPDATE postbus._deliveries SET after_end = true
        WHERE task_id = p_task_id AND message_id || '' = ANY (p_message_ids);
    END IF;
END $$;

CREATE TYPE postbus._task_effect AS (
    task_id text, outcome text, result text, messages integer,
    dead_end boolean,                       -- it published nothing in the task, or only with a delay, or was an undo
    message_ids text[]                      -- what it published, if it failed the task
);

CREATE OR REPLACE FUNCTION postbus._apply_effects(p_effects postbus._task_effect[], p_spent postbus._usage[]) RETURNS text[]
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    e record;
    one postbus._task_effect := p_effects[1];
BEGIN
    IF cardinality(p_effects) = 1 AND one.outcome IS NULL AND NOT one.dead_end THEN     -- a plain hop
        RETURN postbus._charge(ARRAY[one.task_id], ARRAY[one.messages], p_spent);
    END IF;
    FOR e IN SELECT * FROM unnest(p_effects) WITH ORDINALITY WHERE outcome IS NOT NULL ORDER BY task_id, ordinality
    LOOP
        IF e.outcome ^@ 'idle:' THEN
            PERFORM postbus._propose_outcome(e.task_id, split_part(e.outcome, ':', 2), e.result);
        ELSE
            PERFORM postbus._set_outcome(e.task_id, e.outcome,
                CASE e.outcome WHEN 'completed' THEN e.result END, CASE e.outcome WHEN 'failed' THEN e.result END);
        END IF;
        IF cardinality(e.message_ids) > 0 THEN
            PERFORM postbus._spare_messages(e.task_id, e.message_ids);
        END IF;
    END LOOP;
    -- Two last handlers may commit at once and each see the other outstanding, so the sweeper decides.
    INSERT INTO postbus._stall_checks (task_id)
    SELECT task_id FROM unnest(p_effects) effect
    GROUP BY task_id HAVING CASE WHEN bool_or(outcome IN ('completed', 'failed'))
        THEN EXISTS (
                SELECT FROM postbus._deliveries d WHERE d.task_id = effect.task_id AND type = 'postbus.Idle' OFFSET 0)
            OR (SELECT ending FROM postbus._tasks t WHERE t.task_id = effect.task_id) IS NOT NULL
        ELSE bool_or(dead_end) END;
    RETURN (SELECT postbus._charge(array_agg(task_id), array_agg(messages), p_spent) FROM unnest(p_effects));
END $$;

CREATE OR REPLACE FUNCTION postbus._event(
    p_type text, p_payload json, p_task_id text, p_key text, p_caused_by text, p_depth integer, p_after_end boolean
) RETURNS postbus._outgoing LANGUAGE sql AS $$
    SELECT gen_random_uuid()::text, p_task_id, p_type, p_key, p_type, p_payload::text, NULL, NULL::float8,
        0::smallint, 'postbus', NULL, p_caused_by, p_depth, p_after_end, false, NULL,
        (SELECT trace FROM postbus.outbox WHERE message_id = coalesce(p_caused_by, 'postbus.start:' || p_task_id)),
        NULL, NULL
$$;

CREATE OR REPLACE FUNCTION postbus._is_halted(t postbus._tasks, p_after_end boolean) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT t.halt IS NOT NULL AND (t.halts_all OR NOT p_after_end) $$;

CREATE OR REPLACE FUNCTION postbus._halted(p_task_id text, p_after_end boolean) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._tasks t WHERE task_id = p_task_id AND postbus._is_halted(t, p_after_end) OFFSET 0
$$;

CREATE OR REPLACE FUNCTION postbus._halt_tasks(p_task_ids text[], p_halt text, p_by text) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    cause postbus._tasks;
    v_own_error text;
    v_error text;
    v record;
BEGIN
    SELECT * INTO cause FROM postbus._tasks WHERE task_id = p_by;
    IF p_halt = 'timed_out' THEN
        v_own_error := format('The deadline passed at %s.', date_trunc('second', cause.deadline));
        v_error := format('The deadline of its ancestor %L passed at %s.', p_by, date_trunc('second', cause.deadline));
    ELSE
        v_error := format('Its ancestor %L %s.', p_by,
            CASE cause.outcome WHEN 'failed' THEN 'failed' ELSE 'was cancelled' END);
    END IF;
    WITH halted AS (
        UPDATE postbus._tasks SET halt = p_halt, halted_by = p_by, ending = 'halting', paused_by_hand = false,
            loop_found = NULL,
            forgiven_messages = spent_messages, forgiven_tokens = spent_tokens, forgiven_cost = spent_cost,
            outcome = coalesce(outcome, p_halt), finished_at = coalesce(finished_at, v_now),
            error = CASE WHEN outcome IS NOT NULL THEN error WHEN task_id = p_by THEN v_own_error ELSE v_error END
        WHERE task_id = ANY (p_task_ids) AND halt IS NULL RETURNING task_id, key, parent_id, paused_at, finished_at
    ), checks AS (
        INSERT INTO postbus._stall_checks (task_id)
        SELECT DISTINCT id FROM halted, unnest(ARRAY[task_id, parent_id]) id
        WHERE finished_at = v_now AND id IS NOT NULL
    )
    SELECT array_agg(task_id) FILTER (WHERE paused_at IS NOT NULL) AS paused,
        array_agg(postbus._event('TaskTimedOut', json_build_object('task_id', task_id, 'deadline', cause.deadline),
            task_id, key, NULL, 0, true)) FILTER (WHERE p_halt = 'timed_out' AND finished_at = v_now) AS events
    INTO v FROM halted;
    PERFORM postbus._apply_pause(id) FROM unnest(v.paused) id;
    IF v.events IS NOT NULL THEN
        PERFORM postbus._relay_batch(v.events, true);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._halt_children(parent postbus._tasks, p_task_ids text[]) RETURNS void LANGUAGE sql AS $$
    SELECT postbus._halt_tasks(p_task_ids, CASE parent.halt WHEN 'timed_out' THEN 'timed_out' ELSE 'cancelled' END,
        coalesce(parent.halted_by, parent.task_id))
$$;

CREATE OR REPLACE FUNCTION postbus._left_to_cancel(t postbus._tasks) RETURNS text[] LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_is_paused boolean := t.paused_by_hand OR t.loop_found IS NOT NULL;
BEGIN
    IF t.halt <> 'timed_out' AND NOT v_is_paused THEN
        RETURN '{}';
    END IF;
    RETURN array(SELECT task_id FROM postbus._tasks h
        WHERE task_id = ANY (array(SELECT task_id FROM postbus._subtree(t.task_id)))
            AND halt IS NOT NULL AND NOT halts_all
            AND (v_is_paused AND ending IS NULL
                OR halt = 'timed_out' AND (SELECT true FROM postbus._undos WHERE task_id = h.task_id LIMIT 1) IS NULL)
            AND (SELECT bool_or(after_end AND state <> 'dead') AND NOT bool_or(type = 'TaskCancelled' AND after_end)
                FROM postbus._deliveries WHERE task_id = h.task_id));
END $$;

CREATE OR REPLACE FUNCTION postbus._cancel(p_task_id text) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    t postbus._tasks;
BEGIN
    SELECT * INTO t FROM postbus._tasks WHERE task_id = p_task_id FOR NO KEY UPDATE;
    IF t.halt IS NULL THEN
        IF NOT FOUND OR t.outcome IS NOT NULL AND NOT postbus._has_outstanding(p_task_id) THEN
            RETURN false;
        END IF;
        PERFORM postbus._halt_tasks(ARRAY[p_task_id], 'cancelled', p_task_id);
        RETURN true;
    END IF;
    UPDATE postbus._tasks SET halts_all = true, ending = 'halting'
    WHERE task_id = ANY (postbus._left_to_cancel(t)) AND halt IS NOT NULL;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE postbus._tasks SET paused_by_hand = false, loop_found = NULL WHERE task_id = p_task_id;
    PERFORM postbus._apply_pause(p_task_id);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION postbus._stop_deliveries(p_ids bigint[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v record;
    gone record;
BEGIN
    PERFORM postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY (p_ids)));
    -- This waits for a flush that is under way, and a later one sees the halt.
    PERFORM FROM postbus._deliveries WHERE id = ANY (p_ids) ORDER BY id FOR UPDATE;
    WITH marked AS (
        UPDATE postbus._deliveries d SET stopping = true, run_at = least(run_at, v_now),
            state = CASE WHEN state IN ('waiting', 'paused', 'dead') THEN 'ready' ELSE state END,
            attempts = CASE state WHEN 'dead' THEN 0 ELSE attempts END,
            crashes = CASE state WHEN 'dead' THEN 0 ELSE crashes END
        WHERE id = ANY (p_ids) AND CASE state
            WHEN 'dead' THEN has_clean_up AND (SELECT true FROM postbus._steps WHERE delivery_id = d.id LIMIT 1)
            WHEN 'running' THEN (SELECT true FROM postbus._workers WHERE name = d.worker)
            ELSE stopping OR runs > 0 AND (SELECT true FROM postbus._steps WHERE delivery_id = d.id LIMIT 1) END
            AND (mailbox IS NOT NULL OR (SELECT '*' = ANY (types) FROM postbus._agents WHERE name = d.agent) IS NOT TRUE)
        RETURNING id, worker
    )
    SELECT array_agg(id) AS ids, array_agg(DISTINCT worker) AS workers INTO v FROM marked;
    FOR gone IN
        SELECT (SELECT halt FROM postbus._tasks WHERE task_id = d.task_id) AS reason, array_agg(id) AS ids
        FROM postbus._deliveries d WHERE id = ANY (array(SELECT unnest(p_ids) EXCEPT SELECT unnest(v.ids))) GROUP BY 1
    LOOP
        PERFORM postbus._withdraw_deliveries(gone.ids, gone.reason);
    END LOOP;
    PERFORM postbus._notify_unclaimed(v.ids);
    PERFORM postbus._request_recheck(v.workers);
END $$;

CREATE OR REPLACE FUNCTION postbus._halt_batch(p_causes text[]) RETURNS integer LANGUAGE plpgsql SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_task_ids text[];
    v_ids bigint[];
    v_children text[];
    v_room integer := 2000;
    parent postbus._tasks;
BEGIN
    -- Not a lock on a task's row, which an exchange may wait for while it holds a mailbox. A replay that reopens a task
    -- takes this lock too.
    PERFORM pg_advisory_xact_lock(hashtext('postbus.halting'), 0);
    v_task_ids := array(SELECT task_id FROM postbus._tasks
        WHERE ending = 'halting' AND (p_causes IS NULL OR halted_by = ANY (p_causes)) LIMIT 500);
    -- A time-out leaves the dead letters that hold no mailbox, for a replay.
    v_ids := array(
        SELECT d.id FROM postbus._tasks t, LATERAL (
            SELECT id FROM postbus._deliveries
            WHERE task_id = t.task_id AND postbus._is_halted(t, after_end) AND NOT stopping
                AND (t.halt <> 'timed_out' OR state <> 'dead' OR held) OFFSET 0) d
        WHERE t.task_id = ANY (v_task_ids) AND t.halt IS NOT NULL LIMIT 1000);
    IF cardinality(v_ids) > 0 THEN
        PERFORM postbus._stop_deliveries(v_ids);
    END IF;
    FOR parent IN SELECT * FROM postbus._tasks t WHERE task_id = ANY (v_task_ids)
        AND (SELECT true FROM postbus._tasks c WHERE c.parent_id = t.task_id AND c.halt IS NULL LIMIT 1)
    LOOP
        v_children := array(
            SELECT task_id FROM postbus._tasks WHERE parent_id = parent.task_id AND halt IS NULL LIMIT v_room);
        PERFORM postbus._halt_children(parent, v_children);
        v_room := v_room - cardinality(v_children);
        EXIT WHEN v_room = 0;
    END LOOP;
    IF cardinality(v_ids) = 0 AND v_children IS NULL THEN
        -- A task that was cancelled meanwhile has a new halt, which this batch may not have seen.
        WITH done AS (
            UPDATE postbus._tasks t SET ending = 'stopping' WHERE task_id = ANY (v_task_ids) AND (
                SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND postbus._is_halted(t, after_end)
                    AND NOT stopping AND state || '' <> 'dead' LIMIT 1) IS NULL
            RETURNING task_id
        )
        INSERT INTO postbus._stall_checks (task_id) SELECT task_id FROM done;
    END IF;
    RETURN cardinality(v_task_ids);
END $$;

CREATE OR REPLACE FUNCTION postbus._go_on_ending(p_task_ids text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
BEGIN
    p_task_ids := array(SELECT task_id FROM postbus._tasks
        WHERE task_id = ANY (p_task_ids) AND ending || '' IN ('stopping', 'undoing')
        ORDER BY task_id FOR NO KEY UPDATE);
    IF cardinality(p_task_ids) = 0 THEN
        RETURN;
    END IF;
    -- What the stopped handlers spent must not hold up the undo.
    WITH stopped AS (
        UPDATE postbus._tasks t SET ending = 'undoing', (forgiven_messages, forgiven_tokens, forgiven_cost) = (
            SELECT spent_messages, spent_tokens, spent_cost WHERE halt IS NOT NULL UNION ALL SELECT 0, 0, 0 LIMIT 1)
        WHERE task_id = ANY (p_task_ids) AND ending || '' = 'stopping' AND (
            SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND stopping AND state || '' <> 'dead'
            LIMIT 1
        ) IS NULL
        RETURNING task_id, key, outcome, halts_all, paused_at, ancestors
    )
    SELECT array_agg(task_id) FILTER (WHERE paused_at IS NOT NULL) AS paused,
        array_agg(postbus._event('TaskCancelled', json_build_object('task_id', task_id), task_id, key, NULL, 0, true))
            FILTER (WHERE outcome = 'cancelled' AND NOT halts_all) AS events,
        array(SELECT DISTINCT unnest(ancestors) FROM stopped) AS ancestors
    INTO v FROM stopped;
    -- They spent from their ancestors' budgets too, whose own handlers may have stopped long before.
    WITH forgiven AS (
        UPDATE postbus._tasks
        SET forgiven_messages = spent_messages, forgiven_tokens = spent_tokens, forgiven_cost = spent_cost
        WHERE task_id = ANY (v.ancestors) AND halt IS NOT NULL AND ending || '' = 'undoing'
            AND (forgiven_messages, forgiven_tokens, forgiven_cost) <> (spent_messages, spent_tokens, spent_cost)
        RETURNING task_id, paused_at
    )
    SELECT v.paused || array_agg(task_id) INTO v.paused FROM forgiven WHERE paused_at IS NOT NULL;
    PERFORM postbus._apply_pause(id) FROM unnest(v.paused) id;
    IF v.events IS NOT NULL THEN
        PERFORM postbus._relay_batch(v.events, true);
    END IF;
    p_task_ids := array(SELECT task_id FROM postbus._tasks t WHERE task_id = ANY (p_task_ids) AND CASE
        WHEN ending <> 'undoing' THEN false
        WHEN (SELECT true FROM postbus._tasks c WHERE c.parent_id = t.task_id AND c.ending IS NOT NULL LIMIT 1)
            THEN false
        WHEN (SELECT true FROM postbus._undos u WHERE u.task_id = t.task_id LIMIT 1) THEN NOT postbus._go_on_undoing(t)
        ELSE true END);
    WITH ended AS (UPDATE postbus._tasks SET ending = NULL WHERE task_id = ANY (p_task_ids) RETURNING parent_id)
    INSERT INTO postbus._stall_checks (task_id) SELECT DISTINCT parent_id FROM ended WHERE parent_id IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION postbus._drop_halted(p_ids bigint[], p_task_ids text[], p_now timestamptz) RETURNS bigint[]
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_barred text[] := array(
        SELECT task_id FROM postbus._tasks t WHERE task_id = ANY (p_task_ids) AND postbus._bars_claims(t, p_now));
    v_lines text[];
    v record;
BEGIN
    IF cardinality(v_barred) = 0 THEN
        RETURN p_ids;
    END IF;
    -- A child that was started as its ancestor ended, or that _halt_batch has yet to come to.
    PERFORM postbus._halt_children(a, ARRAY[t.task_id]) FROM postbus._tasks t, LATERAL (
        SELECT l AS a FROM postbus._tasks l
        WHERE task_id = ANY (t.ancestors) AND (halt IS NOT NULL OR outcome = 'failed')
        ORDER BY cardinality(ancestors) DESC NULLS LAST LIMIT 1 FOR SHARE) nearest   -- a replay may be reopening it
    WHERE t.task_id = ANY (v_barred) AND t.halt IS NULL;
    v_lines := array(SELECT DISTINCT unnest(ancestors || task_id) FROM postbus._tasks WHERE task_id = ANY (v_barred));
    v_lines := array(SELECT task_id FROM postbus._tasks t
        WHERE task_id = ANY (v_lines) AND postbus._bars(t, p_now) ORDER BY task_id FOR SHARE);
    SELECT array_agg(id) FILTER (WHERE bar = 'halted') AS halted,
        array_agg(id) FILTER (WHERE bar = 'overdue') AS overdue,
        array_agg(id) FILTER (WHERE bar = 'paused') AS paused, array_agg(agent) FILTER (WHERE bar = 'paused') AS agents,
        array_agg(tenant) FILTER (WHERE bar = 'paused') AS tenants, array_agg(key) FILTER (WHERE bar = 'paused') AS keys
    INTO v FROM (
        -- Only a row that is locked counts: a pause that began since may end without seeing what is set aside here.
        SELECT id, agent, tenant, key, (
            SELECT min(CASE WHEN l.task_id = d.task_id AND postbus._is_halted(l, d.after_end) THEN 'halted'
                WHEN postbus._is_overdue(l, p_now) THEN 'overdue' WHEN postbus._pauses(l) THEN 'paused' END COLLATE "C")
            FROM postbus._tasks l WHERE l.task_id || '' = ANY (v_lines)
                AND l.task_id = ANY (
                    (SELECT ancestors || task_id FROM postbus._tasks WHERE task_id = d.task_id)::text[])
        ) AS bar
        FROM postbus._deliveries d WHERE id = ANY (p_ids) AND task_id || '' = ANY (v_barred) OFFSET 0) barred;
    IF v.halted IS NOT NULL THEN
        PERFORM postbus._stop_deliveries(v.halted);
    END IF;
    IF v.paused IS NOT NULL THEN
        UPDATE postbus._deliveries SET state = 'paused' WHERE id = ANY (v.paused);
        PERFORM postbus._notify_unclaimed(postbus._wake_heads(v.agents, v.tenants, v.keys));
    END IF;
    IF v.overdue IS NOT NULL THEN           -- the sweeper is about to time it out
        UPDATE postbus._deliveries SET run_at = p_now + interval '100ms' WHERE id = ANY (v.overdue);
    END IF;
    RETURN array(SELECT id FROM unnest(p_ids) given (id) WHERE id <> ALL (coalesce(v.paused || v.overdue, '{}'))
        AND (SELECT true FROM postbus._deliveries d WHERE d.id = given.id));
END $$;

CREATE OR REPLACE FUNCTION postbus._store_undos(p_steps postbus._step_write[]) RETURNS bigint[] LANGUAGE plpgsql
SET enable_nestloop = on AS $$
DECLARE
    w record;
    t record;
    v_id bigint;
    v_late bigint[];
BEGIN
    FOR w IN SELECT p.delivery_id, p.token, p.name, p.status, p.messages[1] AS message, d.task_id
        FROM unnest(p_steps) WITH ORDINALITY p, LATERAL (
            SELECT task_id FROM postbus._deliveries WHERE id = p.delivery_id AND token = p.token AND NOT after_end
            OFFSET 0) d
        WHERE p.kind = 'undo' ORDER BY d.task_id, p.ordinality
    LOOP
        -- With this lock, a failure either sees the undo or is seen here.
        SELECT halt, outcome, ending, created_at INTO t FROM postbus._tasks WHERE task_id = w.task_id FOR NO KEY UPDATE;
        IF w.status = 'late' THEN
            -- A step that is older than its task was taken over by a fork, and is the original's to undo.
            CONTINUE WHEN t.created_at > (
                SELECT started_at FROM postbus._steps WHERE delivery_id = w.delivery_id AND name = w.name);
            -- New code has given a stored step an undo. It counts until the undoing begins, and goes in its step's
            -- place.
            INSERT INTO postbus._undos (task_id, delivery_id, name, message)
            SELECT w.task_id, w.delivery_id, w.name, to_json(w.message)
            WHERE t.halt IS NULL OR t.ending IN ('halting', 'stopping') ON CONFLICT DO NOTHING;
            CONTINUE WHEN NOT FOUND;
            FOR v_id IN SELECT u.id FROM postbus._undos u LEFT JOIN postbus._steps s USING (delivery_id, name)
                WHERE u.delivery_id = w.delivery_id AND coalesce(s.started_at, 'infinity') > (
                    SELECT started_at FROM postbus._steps WHERE delivery_id = w.delivery_id AND name = w.name)
                ORDER BY u.id
            LOOP
                UPDATE postbus._undos SET id = DEFAULT WHERE id = v_id;
            END LOOP;
        ELSIF t.halt IS NOT NULL OR t.outcome = 'failed' THEN
            v_late := v_late || w.token;
        ELSE
            -- A replay has the step run again. If that is safe and its undo is the same, one undo covers both runs.
            DELETE FROM postbus._undos WHERE task_id = w.task_id AND dropped_step IS NOT NULL
                AND delivery_id = w.delivery_id AND name = w.name AND dropped_step ->> 'once' IS DISTINCT FROM 'true'
                AND (message ->> 'type', message ->> 'payload') = ((w.message).type, (w.message).payload);
            -- A step that runs again may have other arguments, as after a corrected payload.
            INSERT INTO postbus._undos (task_id, delivery_id, name, message)
            VALUES (w.task_id, w.delivery_id, w.name, to_json(w.message))
            ON CONFLICT (delivery_id, name) WHERE dropped_step IS NULL DO UPDATE SET message = excluded.message;
        END IF;
    END LOOP;
    RETURN v_late;
END $$;

CREATE OR REPLACE FUNCTION postbus._would_undo(t postbus._tasks, u postbus._undos) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT t.outcome IS DISTINCT FROM 'completed' OR u.published_at IS NOT NULL
        OR EXISTS (SELECT FROM postbus._withdrawn
            WHERE task_id = t.task_id AND reason = t.halt AND delivery_id = u.delivery_id)
        OR EXISTS (SELECT FROM postbus._deliveries
            WHERE id = u.delivery_id AND (stopping OR held OR state || '' <> 'dead'))
$$;

CREATE OR REPLACE FUNCTION postbus._go_on_undoing(t postbus._tasks) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    u postbus._undos;
    m postbus._outgoing;
BEGIN
    -- A replay with another payload gives the message a new id, which begins as the old one did.
    IF EXISTS (SELECT FROM postbus._deliveries
            WHERE task_id = t.task_id AND starts_with(message_id || '', 'postbus.undo:'))
        OR EXISTS (SELECT FROM postbus._unrouted WHERE message_id = (
            SELECT 'postbus.undo:' || id FROM postbus._undos WHERE task_id = t.task_id AND published_at IS NOT NULL
            ORDER BY id LIMIT 1))
    THEN
        RETURN true;
    END IF;
    SELECT * INTO u FROM postbus._undos due
    WHERE task_id = t.task_id AND published_at IS NULL AND postbus._would_undo(t, due) ORDER BY id DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE postbus._undos SET published_at = postbus._clock() WHERE id = u.id;
    m := json_populate_record(m, u.message);
    m.message_id := 'postbus.undo:' || u.id;
    m.after_end := true;
    m.sender_key := NULL;                   -- so that the mailbox that stored it may handle it
    PERFORM postbus._relay_batch(ARRAY[m], true);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION postbus._ended_as(t postbus._tasks) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(t.outcome, CASE
        WHEN (SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND state || '' = 'dead' LIMIT 1)
        THEN CASE postbus._open_status(t.task_id) WHEN 'failed' THEN 'failed' END END);
END $$;

CREATE OR REPLACE FUNCTION postbus._endings_of(p_task_ids text[]) RETURNS TABLE (task_id text, status text)
LANGUAGE sql STABLE AS $$
    SELECT * FROM (
        SELECT id, (
            SELECT postbus._ended_as(t) FROM postbus._tasks t WHERE t.task_id = id UNION ALL SELECT 'failed' LIMIT 1)
        FROM unnest(p_task_ids) id OFFSET 0
    ) e (task_id, status) WHERE status IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION postbus._recount_join(j postbus._joins) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_ended text[];
    v_completed bigint;
    v_is_met boolean;
BEGIN
    SELECT array_agg(task_id), count(*) FILTER (WHERE status = 'completed') INTO v_ended, v_completed
    FROM postbus._endings_of(j.task_ids);
    j.endings_left := cardinality(j.task_ids) - coalesce(cardinality(v_ended), 0);
    j.completions_left := j.at_least - v_completed;
    v_is_met := least(j.endings_left, j.completions_left) <= 0;
    UPDATE postbus._joins SET endings_left = j.endings_left, completions_left = j.completions_left,
        met_at = CASE WHEN v_is_met THEN coalesce(met_at, postbus._clock()) END
    WHERE delivery_id = j.delivery_id AND name = j.name;
    DELETE FROM postbus._awaited WHERE delivery_id = j.delivery_id AND name = j.name;
    IF NOT v_is_met THEN
        -- A task that is ending right now does not see its row here, so the sweeper looks at each once more.
        WITH awaited AS (
            INSERT INTO postbus._awaited (delivery_id, name, task_id)
            SELECT j.delivery_id, j.name, id FROM (SELECT unnest(j.task_ids) EXCEPT SELECT unnest(v_ended)) open (id)
            RETURNING task_id
        )
        INSERT INTO postbus._stall_checks (task_id) SELECT task_id FROM awaited;
    END IF;
    RETURN v_is_met;
END $$;

CREATE OR REPLACE FUNCTION postbus._join_refusal(s postbus._steps, p_task_ids text[]) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_line text[] := (SELECT ancestors || task_id FROM postbus._tasks WHERE task_id = s.task_id);
    v_tenant text := (SELECT tenant FROM postbus._deliveries WHERE id = s.delivery_id);
    v_id text;
BEGIN
    SELECT id INTO v_id FROM unnest(p_task_ids) id
    WHERE (SELECT v_tenant IN ('', tenant) FROM postbus._tasks WHERE task_id = id) IS NOT TRUE LIMIT 1;
    IF FOUND THEN
        RETURN format('There is no task %L to wait for. Pass the id that start returned. If the task has ended, '
            'retention may have removed it.', v_id);
    END IF;
    SELECT id INTO v_id FROM unnest(p_task_ids) id WHERE id = ANY (v_line) LIMIT 1;
    IF FOUND THEN
        RETURN format('Task %L cannot wait for %s. Pass what it needs in its first message, or ask for it.', s.task_id,
            CASE WHEN v_id = s.task_id THEN 'itself' ELSE format('its ancestor %L', v_id) END);
    END IF;
    SELECT q.task_id INTO v_id FROM postbus._deliveries q
    WHERE agent = s.agent AND tenant = v_tenant AND key = s.key
        AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
        AND q.task_id || '' IN (SELECT unnest(p_task_ids))
        AND (SELECT held FROM postbus._deliveries WHERE id = s.delivery_id)
        AND (SELECT outcome IS NULL FROM postbus._tasks WHERE task_id = q.task_id)
        AND (wants_reply OR (SELECT true FROM postbus._deliveries o
            WHERE o.task_id = q.task_id AND (o.agent || '', o.key || '') <> (s.agent, s.key) LIMIT 1) IS NULL)
    LIMIT 1;
    IF FOUND THEN
        RETURN format('Wait cycle: task %L needs the mailbox %s/%s, which this handler holds while it waits for that '
            'task. Start the task with another key=.', v_id, s.agent, s.key);
    END IF;
    WITH RECURSIVE chain (first, task_id) AS (
        SELECT id COLLATE "C", id COLLATE "C" FROM unnest(p_task_ids) id
        WHERE (SELECT true FROM postbus._awaited WHERE task_id = s.task_id LIMIT 1) AND s.wake_at IS NULL
        UNION
        SELECT c.first, a.task_id FROM chain c, LATERAL (
            SELECT w.delivery_id, w.name FROM postbus._deliveries d, LATERAL (
                SELECT * FROM postbus._steps WHERE delivery_id = d.id AND kind = 'join' AND status || '' = 'waiting'
                    AND wake_at IS NULL OFFSET 0) w
            WHERE d.task_id = c.task_id OFFSET 0) waits, LATERAL (
            SELECT task_id FROM postbus._awaited WHERE delivery_id = waits.delivery_id AND name = waits.name OFFSET 0) a
    )
    SELECT first INTO v_id FROM chain WHERE task_id = s.task_id LIMIT 1;
    RETURN CASE WHEN FOUND THEN format('Wait cycle: task %L waits for task %L, which is waiting for it. '
        'Have one of them send a message instead.', s.task_id, v_id) END;
END $$;

CREATE OR REPLACE FUNCTION postbus._open_join(s postbus._steps, p_members text) RETURNS void LANGUAGE plpgsql
SET enable_nestloop = on AS $$
DECLARE
    j postbus._joins;
    v_task_ids text[];
BEGIN
    IF EXISTS (SELECT FROM postbus._joins WHERE delivery_id = s.delivery_id AND name = s.name) THEN
        RETURN;
    END IF;
    v_task_ids := array(SELECT json_array_elements_text(p_members::json -> 'task_ids'));
    INSERT INTO postbus._joins (delivery_id, name, task_ids, at_least, refusal)
    VALUES (s.delivery_id, s.name, v_task_ids, (p_members::json ->> 'at_least')::integer,
        postbus._join_refusal(s, v_task_ids))
    RETURNING * INTO j;
    IF j.refusal IS NULL THEN
        PERFORM postbus._recount_join(j);
    ELSE
        UPDATE postbus._joins SET met_at = postbus._clock() WHERE delivery_id = s.delivery_id AND name = s.name;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._resolve_join(s postbus._steps, p_time_is_up boolean) RETURNS postbus._steps LANGUAGE plpgsql
SET enable_nestloop = on AS $$
DECLARE
    j postbus._joins;
    v_is_met boolean;
BEGIN
    SELECT * INTO j FROM postbus._joins
    WHERE delivery_id = s.delivery_id AND name = s.name AND (met_at IS NOT NULL OR p_time_is_up) FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN s;
    ELSIF j.refusal IS NOT NULL THEN
        s.status := 'failed';
        s.error := j.refusal;
        RETURN s;
    END IF;
    -- One snapshot gives the result and says whether it is enough: a replay may have reopened a task since the count.
    SELECT coalesce(json_agg(json_build_array(e.task_id, e.status, t.result, CASE
            WHEN t.task_id IS NULL THEN 'The task was pruned or erased.' WHEN t.outcome IS NOT NULL THEN t.error
            ELSE (SELECT error FROM postbus.tasks WHERE task_id = e.task_id) END)), '[]')::text,
        count(*) = cardinality(j.task_ids) OR (count(*) FILTER (WHERE e.status = 'completed') >= j.at_least) IS TRUE
    INTO s.result, v_is_met FROM postbus._endings_of(j.task_ids) e LEFT JOIN LATERAL (
        SELECT task_id, outcome, result, error FROM postbus._tasks WHERE task_id = e.task_id OFFSET 0) t ON true;
    IF v_is_met OR p_time_is_up THEN
        s.status := CASE WHEN v_is_met THEN 'done' ELSE 'timed_out' END;
        s.result_type := extract(epoch FROM s.wake_at - postbus._clock());
        DELETE FROM postbus._awaited WHERE delivery_id = s.delivery_id AND name = s.name;
    ELSE
        s.result := NULL;
        PERFORM postbus._recount_join(j);
    END IF;
    RETURN s;
END $$;

CREATE OR REPLACE FUNCTION postbus._count_endings(p_task_ids text[]) RETURNS void LANGUAGE plpgsql SET enable_nestloop = on AS $$
DECLARE
    c record;
BEGIN
    p_task_ids := array(SELECT DISTINCT task_id FROM postbus._awaited WHERE task_id = ANY (p_task_ids));
    IF cardinality(p_task_ids) = 0 THEN
        RETURN;
    END IF;
    FOR c IN
        SELECT delivery_id, name, array_agg(e.task_id) AS ended,
            array_agg(e.task_id) FILTER (WHERE status = 'completed') AS completed
        FROM postbus._endings_of(p_task_ids) e, LATERAL (
            SELECT delivery_id, name FROM postbus._awaited WHERE task_id = e.task_id OFFSET 0) a
        GROUP BY delivery_id, name ORDER BY delivery_id, name
    LOOP
        PERFORM FROM postbus._joins WHERE delivery_id = c.delivery_id AND name = c.name FOR NO KEY UPDATE;
        WITH counted AS (
            DELETE FROM postbus._awaited WHERE delivery_id = c.delivery_id AND name = c.name AND task_id = ANY (c.ended)
            RETURNING task_id
        ), counts AS (
            SELECT count(*) AS endings, count(*) FILTER (WHERE task_id IN (SELECT unnest(c.completed))) AS completions
            FROM counted
        ), met AS (
            UPDATE postbus._joins SET endings_left = endings_left - endings,
                completions_left = completions_left - completions,
                met_at = CASE WHEN least(endings_left - endings, completions_left - completions) <= 0
                    THEN postbus._clock() END
            FROM counts WHERE delivery_id = c.delivery_id AND name = c.name AND met_at IS NULL RETURNING met_at
        )
        INSERT INTO postbus._wakeups (task_id, awaits)
        SELECT task_id, awaits FROM postbus._steps WHERE delivery_id = c.delivery_id AND name = c.name
            AND (SELECT met_at FROM met) IS NOT NULL;
    END LOOP;
END $$;

CREATE OR REPLACE VIEW postbus.prices AS
SELECT model, input, output, set_at FROM postbus._prices;

CREATE OR REPLACE FUNCTION postbus._cost_at(p postbus._prices, p_input_tokens bigint, p_output_tokens bigint) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT trim_scale((p.input * p_input_tokens + p.output * p_output_tokens) * 0.000001) $$;

CREATE OR REPLACE FUNCTION postbus._unpriced_model(p_task_ids text[]) RETURNS text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT min(model) FROM postbus._usage WHERE task_id = ANY (p_task_ids) AND cost IS NULL);
END $$;

CREATE OR REPLACE FUNCTION postbus._set_price(p_model text, p_input numeric, p_output numeric) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    p postbus._prices;
    c record;
    v_was_paused boolean;
    v_resumed integer := 0;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('postbus.prices'), 0);
    INSERT INTO postbus._prices (model, input, output, set_at) VALUES (p_model, p_input, p_output, postbus._clock())
    ON CONFLICT (model) DO UPDATE SET input = excluded.input, output = excluded.output, set_at = excluded.set_at
    RETURNING * INTO p;
    FOR c IN
        WITH priced AS (
            UPDATE postbus._usage SET cost = postbus._cost_at(p, input_tokens, output_tokens)
            WHERE cost IS NULL AND p_model IN (model, answered_as) RETURNING task_id, cost
        )
        SELECT payer AS task_id, sum(cost) AS cost
        FROM priced, unnest((SELECT ancestors || task_id FROM postbus._tasks t WHERE t.task_id = priced.task_id)) payer
        GROUP BY payer ORDER BY payer
    LOOP
        SELECT postbus._pauses(t) INTO v_was_paused FROM postbus._tasks t WHERE task_id = c.task_id FOR NO KEY UPDATE;
        UPDATE postbus._tasks SET spent_cost = spent_cost + c.cost,
            unpriced_model = postbus._unpriced_model(array(SELECT task_id FROM postbus._subtree(c.task_id)))
        WHERE task_id = c.task_id;
        IF v_was_paused THEN
            v_resumed := v_resumed + (NOT postbus._apply_pause(c.task_id))::integer;
        END IF;
    END LOOP;
    RETURN v_resumed;
END $$;

CREATE OR REPLACE FUNCTION postbus._room(
    p_agent text, p_resumes boolean, p_now timestamptz,
    OUT room integer, OUT again_at timestamptz, OUT limits postbus._agents
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('postbus.limit'), hashtext(p_agent)) THEN
        SELECT 0, p_now + interval '10ms' INTO room, again_at;
        RETURN;
    END IF;
    SELECT * INTO limits FROM postbus._agents WHERE name = p_agent;
    IF limits.concurrency IS NOT NULL THEN
        SELECT limits.concurrency - count(*) INTO room
        FROM postbus._deliveries WHERE agent = p_agent AND state = 'running';
    END IF;
    IF p_resumes THEN
        limits.rate_count := NULL;
        limits.tenant_rate_count := NULL;
    END IF;
    IF limits.rate_count IS NOT NULL THEN
        DELETE FROM postbus._starts WHERE agent = p_agent AND at <= p_now - limits.rate_period;
        SELECT coalesce(sum(count), 0) AS used, coalesce(min(at), p_now) AS oldest INTO v
        FROM postbus._starts WHERE agent = p_agent;
        room := least(room, limits.rate_count - v.used);
        again_at := v.oldest + limits.rate_period;
    END IF;
    IF limits.tenant_rate_count IS NOT NULL THEN
        DELETE FROM postbus._tenant_starts WHERE ctid = ANY (array(
            SELECT ctid FROM postbus._tenant_starts
            WHERE agent = p_agent AND at <= p_now - limits.tenant_rate_period AND count > 0
            ORDER BY at LIMIT 1000 FOR UPDATE SKIP LOCKED));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._tenant_rooms(
    a postbus._agents, p_tenants text[], p_now timestamptz, OUT rooms jsonb, OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_running jsonb := (
        SELECT jsonb_object_agg(tenant, count) FROM (
            SELECT tenant, count(*) FROM postbus._deliveries
            WHERE a.tenant_concurrency IS NOT NULL AND agent = a.name AND state = 'running' GROUP BY tenant) counted);
BEGIN
    SELECT jsonb_object_agg(t.name,
            least(a.tenant_concurrency - coalesce((v_running -> t.name)::integer, 0), a.tenant_rate_count - s.used)),
        min(s.oldest) + a.tenant_rate_period
    INTO rooms, again_at FROM unnest(p_tenants) t (name), LATERAL (
        SELECT coalesce(sum(count), 0) AS used, coalesce(min(at), p_now) AS oldest FROM (
            SELECT count, at FROM postbus._tenant_starts
            WHERE a.tenant_rate_count IS NOT NULL AND agent = a.name AND tenant = t.name
                AND at + a.tenant_rate_period > p_now OFFSET 0) recent) s
    WHERE t.name <> '';
END $$;

CREATE OR REPLACE FUNCTION postbus._within_rooms(p_ids bigint[], p_rooms jsonb) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN array(
        SELECT id FROM (
            SELECT id, turn, row_number() OVER (PARTITION BY tenant ORDER BY turn) > (p_rooms -> tenant)::bigint AS is_over
            FROM unnest(p_ids) WITH ORDINALITY given (id, turn),
                LATERAL (SELECT tenant FROM postbus._deliveries d WHERE d.id = given.id OFFSET 0) d) counted
        WHERE is_over IS NOT TRUE ORDER BY turn);
END $$;

CREATE OR REPLACE FUNCTION postbus._count_starts(a postbus._agents, p_ids bigint[], p_now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF a.rate_count IS NOT NULL THEN
        INSERT INTO postbus._starts (agent, at, count) VALUES (a.name, p_now, cardinality(p_ids));
    END IF;
    IF a.tenant_rate_count IS NOT NULL THEN
        INSERT INTO postbus._tenant_starts (agent, tenant, at, count)
        SELECT a.name, tenant, p_now, count(*) FROM postbus._deliveries WHERE id = ANY (p_ids) AND tenant <> ''
        GROUP BY tenant;
    END IF;
END $$;

CREATE OR REPLACE VIEW postbus._claimable AS
SELECT id, agent, tenant, key, type, priority, run_at, state, runs, mailbox,
    CASE WHEN tenant = '' AND NOT resumes THEN 0
        WHEN run_at > coalesce(lined_up_at, queued_at) THEN -1
        WHEN resumes THEN -2 - (hashtextextended(tenant, 0) & 4611686018427387903)
        ELSE 1 + (hashtextextended(tenant, 0) & 4611686018427387903) END AS lane
FROM postbus._deliveries WHERE state IN ('ready', 'waiting');

CREATE OR REPLACE VIEW postbus._unusual AS
SELECT priority FROM postbus._deliveries
WHERE (priority <> 0 OR tenant <> '' OR resumes) AND state IN ('ready', 'waiting');

CREATE OR REPLACE FUNCTION postbus._line_up(
    p_agents text[], p_priorities smallint[], p_now timestamptz, OUT again_at timestamptz, OUT lined jsonb, OUT resumed jsonb
) LANGUAGE plpgsql AS $$
BEGIN
    FOR is_moved IN 0..1 LOOP
        SELECT min(first_at), jsonb_object_agg(level, agents) FILTER (WHERE agents IS NOT NULL),
            jsonb_object_agg(level, resuming) FILTER (WHERE resuming IS NOT NULL)
        INTO again_at, lined, resumed FROM unnest(p_priorities) p (level), LATERAL (
            SELECT min((SELECT run_at FROM postbus._claimable WHERE agent = name AND priority = level AND lane = -1
                    AND run_at < 'infinity' ORDER BY run_at LIMIT 1)) AS first_at,
                array_agg(name) FILTER (WHERE (SELECT true FROM postbus._claimable
                    WHERE agent = name AND priority = level AND lane > 0 ORDER BY lane LIMIT 1)) AS agents,
                array_agg(name) FILTER (WHERE (SELECT true FROM postbus._claimable
                    WHERE agent = name AND priority = level AND lane < -1 ORDER BY lane LIMIT 1)) AS resuming
            FROM unnest(p_agents) a (name)) found;
        EXIT WHEN is_moved = 1 OR (again_at <= p_now) IS NOT TRUE;
        UPDATE postbus._deliveries SET lined_up_at = p_now WHERE id = ANY (array(
            SELECT id FROM unnest(p_agents) a (name), unnest(p_priorities) p (level), LATERAL (
                SELECT * FROM (
                    SELECT id FROM postbus._claimable WHERE agent = name AND priority = level AND lane = -1
                        AND run_at <= p_now ORDER BY run_at, id LIMIT 200 FOR UPDATE SKIP LOCKED) oldest
                UNION ALL
                SELECT * FROM (
                    SELECT id FROM postbus._claimable WHERE agent = name AND priority = level AND lane = -1
                        AND run_at <= p_now ORDER BY run_at DESC, id DESC LIMIT 20 FOR UPDATE SKIP LOCKED) newest) due));
    END LOOP;
    again_at := CASE WHEN again_at <= p_now THEN p_now + interval '5ms' ELSE again_at END;
END $$;

CREATE OR REPLACE FUNCTION postbus._lanes(p_agent text, p_priority smallint, p_first bigint, p_last bigint)
RETURNS TABLE (lane bigint, tenant text) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (lane, tenant) AS (
        SELECT p_first - 1, NULL::text COLLATE "C"
        UNION ALL
        SELECT n.* FROM found f, LATERAL (
            SELECT lane, tenant FROM postbus._claimable
            WHERE agent = p_agent AND priority = p_priority AND lane > f.lane AND lane <= p_last
            ORDER BY lane LIMIT 1) n
    )
    SELECT * FROM found WHERE tenant IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION postbus._take_turns(
    p_agents text[], p_priority smallint, p_resumes boolean, p_handles jsonb, p_look integer, p_crowded integer[],
    p_limits postbus._agents, p_reach integer, p_now timestamptz,
    INOUT turn bigint, OUT ids bigint[], OUT agents text[], OUT lanes bigint[], OUT rooms jsonb, OUT passed integer,
    OUT has_more boolean, OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_first bigint := CASE WHEN p_resumes THEN -4611686018427387905 ELSE 1 END;
    v_last bigint := CASE WHEN p_resumes THEN -2 ELSE 4611686018427387904 END;
    v_lanes bigint[];
    v_tenants text[];
    v_barred jsonb;
    v_open integer;                         -- the lanes that have room
    v record;
BEGIN
    turn := coalesce(turn, v_first + (random() * 4e18)::bigint);
    SELECT array_agg(lane), array_agg(tenant) INTO v_lanes, v_tenants FROM (
        SELECT lane, min(tenant) AS tenant FROM unnest(p_agents) a (name), LATERAL (
            SELECT * FROM postbus._lanes(name, p_priority, greatest(turn + 1, v_first), v_last)
            UNION ALL
            (SELECT 0, '' FROM postbus._claimable
             WHERE NOT p_resumes AND agent = name AND priority = p_priority AND lane = 0 AND run_at <= p_now
             ORDER BY run_at LIMIT 1)
            UNION ALL
            SELECT * FROM postbus._lanes(name, p_priority, v_first, turn)
            LIMIT p_look + 1) l
        GROUP BY lane ORDER BY lane <= turn, lane LIMIT p_look + 1) next;
    has_more := cardinality(v_lanes) > p_look;
    v_lanes := v_lanes[:p_look];
    v_tenants := v_tenants[:p_look];
    v_open := cardinality(v_lanes);
    IF p_limits.tenant_concurrency IS NOT NULL OR p_limits.tenant_rate_count IS NOT NULL THEN
        SELECT * INTO rooms, again_at FROM postbus._tenant_rooms(p_limits, v_tenants, p_now);
    END IF;
    SELECT jsonb_object_agg(tenant, 0) INTO v_barred FROM postbus._barred_tenants;
    rooms := coalesce(rooms || v_barred, rooms, v_barred);
    IF rooms IS NOT NULL THEN
        SELECT v_open - count(*) INTO v_open FROM unnest(v_tenants) name WHERE (rooms -> name)::integer <= 0;
    END IF;
    WITH locked AS (
        SELECT d.id, d.agent, l.lane, l.place, q.quota,
            row_number() OVER (PARTITION BY l.place ORDER BY d.run_at, d.id) AS round
        FROM unnest(v_lanes, v_tenants) WITH ORDINALITY l (lane, tenant, place), LATERAL (
            SELECT least((p_look - 1) / greatest(v_open, 1) + 1, (rooms -> l.tenant)::bigint * p_reach) AS quota
        ) q, LATERAL (
            -- In a fixed order, one of a tenant's agents could starve another.
            SELECT due.* FROM (SELECT name FROM unnest(p_agents) name WHERE q.quota > 0 ORDER BY random()) a, LATERAL (
                SELECT id, agent, run_at FROM postbus._claimable
                WHERE agent = a.name AND priority = p_priority AND lane = l.lane AND run_at <= p_now
                    AND p_handles -> a.name ?| ARRAY[type, '*'] AND (mailbox = ANY (p_crowded)) IS NOT TRUE
                ORDER BY run_at, id LIMIT q.quota FOR UPDATE SKIP LOCKED) due
            LIMIT greatest(q.quota, 0)) d
    )
    SELECT array_agg(id ORDER BY round, place) AS ids, array_agg(lane ORDER BY round, place) AS lanes,
        array_agg(agent ORDER BY round, place) AS agents,
        bool_or(round = quota) AS has_full_lane, count(*) FILTER (WHERE round = 1) AS served
    INTO v FROM locked;
    ids := v.ids[:p_look];
    agents := v.agents[:p_look];
    lanes := v.lanes[:p_look];
    passed := coalesce(cardinality(v_lanes), 0) - v.served;
    turn := CASE WHEN has_more THEN v_lanes[p_look] ELSE coalesce(v.lanes[cardinality(ids)], turn) END;
    has_more := (has_more OR v.has_full_lane) IS TRUE;
END $$;

CREATE OR REPLACE FUNCTION postbus._clear_lanes(
    p_locked bigint[], p_agents text[], p_lanes bigint[], p_admitted bigint[], p_priority smallint, p_handles jsonb,
    p_now timestamptz, INOUT budget integer, OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_look integer;
    v_locked bigint[];
    stuck record;
    v record;
BEGIN
    FOR stuck IN
        SELECT agent, lane FROM unnest(p_locked, p_agents, p_lanes) l (id, agent, lane)
        GROUP BY agent, lane HAVING NOT bool_or(id = ANY (p_admitted))
    LOOP
        FOREACH v_look IN ARRAY '{4, 16, 64, 256}'::integer[] LOOP
            EXIT WHEN budget <= 0;
            v_locked := array(
                SELECT id FROM postbus._claimable
                WHERE agent = stuck.agent AND priority = p_priority AND lane = stuck.lane AND run_at <= p_now
                    AND p_handles -> stuck.agent ?| ARRAY[type, '*']
                ORDER BY run_at, id LIMIT v_look FOR UPDATE SKIP LOCKED);
            EXIT WHEN cardinality(v_locked) = 0;
            budget := budget - cardinality(v_locked);
            v := postbus._admit(v_locked, p_now);
            again_at := least(again_at, v.again_at);
            EXIT WHEN cardinality(v.ids) > 0 OR v.has_missed_mail OR cardinality(v_locked) < v_look;
        END LOOP;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION postbus._claim(
    p_worker text, p_handles jsonb, p_token bigint, p_want integer, p_agents text[], p_since timestamptz[],
    p_limited text[], p_suspects integer, p_turns jsonb DEFAULT NULL,
    OUT claimed postbus._claimed[], OUT next_in float8, OUT turns jsonb
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_next timestamptz;
    v_budget integer := p_want + 2000;      -- rows to look at, which bounds the locks taken
    v_priority smallint := 32767;
    v_priorities smallint[] := '{0}';       -- those in use
    v_is_unusual boolean := false;
    v_lined jsonb;                          -- this and the next: see _line_up
    v_resumed jsonb;
    v_resumes_first boolean;                -- drawn by lot, as either kind could starve the other
    v_dealt smallint;                       -- the priority at which the agents with no limit have had their turns
    v_is_limited boolean;
    v_agents text[];
    v_ring text;                            -- the key in `turns`; null if tenants take none
    v_limits postbus._agents;
    v_room integer;
    target record;                          -- an agent at one priority, with its handlers that resume or the others
    v record;
BEGIN
    LOOP
        SELECT priority INTO v_priority FROM postbus._unusual WHERE priority < v_priority ORDER BY priority DESC LIMIT 1;
        EXIT WHEN NOT FOUND;
        v_is_unusual := true;
        v_priorities := array_remove(v_priorities, v_priority) || v_priority;
    END LOOP;
    IF v_is_unusual THEN
        SELECT * INTO v_next, v_lined, v_resumed FROM postbus._line_up(p_agents, v_priorities, v_now);
        v_resumes_first := random() < 0.5;
    END IF;

    FOR target IN
        SELECT a.agent, p.priority, resumes,
            (SELECT run_at FROM postbus._claimable d
             WHERE d.agent = a.agent AND d.priority = p.priority AND d.lane = 0 AND NOT resumes
                AND d.run_at >= CASE p.priority WHEN 0 THEN coalesce(p_since[place], '-infinity') ELSE '-infinity' END
                AND d.run_at <= v_now
             ORDER BY d.run_at LIMIT 1) AS first_at,
            (SELECT run_at FROM postbus._claimable d
             WHERE d.agent = a.agent AND d.priority = p.priority AND d.lane = 0
                AND d.run_at > v_now AND d.run_at < 'infinity'
             ORDER BY d.run_at LIMIT 1) AS next_at
        FROM unnest(p_agents) WITH ORDINALITY a (agent, place), unnest(v_priorities) p (priority),
            unnest(CASE WHEN v_resumed -> p.priority::text ? a.agent THEN '{t, f}' ELSE '{f}'::boolean[] END) resumes
        ORDER BY p.priority DESC, a.place, resumes <> v_resumes_first
    LOOP
        v_next := least(v_next, target.next_at);
        CONTINUE WHEN p_want = 0;
        v_is_limited := (target.agent = ANY (p_limited)) IS TRUE;
        v_agents := ARRAY[target.agent];
        v_ring := NULL;
        IF target.resumes OR v_is_limited AND v_lined -> target.priority::text ? target.agent THEN
            v_ring := concat_ws(' ', target.priority, target.resumes, target.agent);
        ELSIF NOT v_is_limited AND v_lined ? target.priority::text THEN
            CONTINUE WHEN v_dealt = target.priority;
            v_dealt := target.priority;
            v_agents := array(SELECT name FROM unnest(p_agents) name WHERE (name = ANY (p_limited)) IS NOT TRUE);
            v_ring := target.priority;
        ELSE
            CONTINUE WHEN target.first_at IS NULL;
        END IF;
        v_room := p_want;
        v_limits := NULL;
        IF v_is_limited THEN
            v := postbus._room(target.agent, target.resumes, v_now);
            v_room := least(v_room, v.room);
            v_next := least(v_next, v.again_at);
            v_limits := v.limits;
            CONTINUE WHEN v_room <= 0;
        END IF;
        v := postbus._fill_room(p_worker, p_handles, p_token, v_now, v_agents, target.priority, target.resumes, v_limits,
            v_room, CASE WHEN v_ring IS NULL THEN target.first_at END, (p_turns -> v_ring)::bigint, v_budget, p_suspects);
        claimed := claimed || v.claimed;
        p_want := p_want - coalesce(cardinality(v.claimed), 0);
        v_next := least(v_next, v.again_at);
        v_budget := v.budget;
        p_suspects := v.suspects;
        IF v.turn IS NOT NULL THEN
            turns := coalesce(turns, p_turns, '{}') || jsonb_build_object(v_ring, v.turn);
        END IF;
    END LOOP;
    next_in := extract(epoch FROM v_next - postbus._clock());
END $$;

CREATE OR REPLACE FUNCTION postbus._fill_room(
    p_worker text, p_handles jsonb, p_token bigint, p_now timestamptz,
    p_agents text[], p_priority smallint, p_resumes boolean, p_limits postbus._agents, p_room integer,
    p_first_at timestamptz, INOUT turn bigint, INOUT budget integer, INOUT suspects integer,
    OUT claimed postbus._claimed[], OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_look integer := p_room;
    v_passed integer := 0;
    v_locked bigint[];
    v_has_more boolean;
    v_rooms jsonb;
    v_ids bigint[];
    v_parked_in integer[];
    v_crowded integer[];                    -- mailboxes to pass over, in the last look
    v_turns record;
    v record;
BEGIN
    WHILE p_room > 0 LOOP
        IF budget <= 0 THEN
            again_at := p_now;
            EXIT WHEN v_crowded IS NOT NULL;
            -- Parking a long queue takes many calls. Reading past it is far cheaper, so others need not wait.
            v_crowded := coalesce(v_parked_in, '{}');
            v_look := p_room;
        END IF;
        IF p_first_at IS NOT NULL THEN
            v_locked := array(
                SELECT id FROM postbus._claimable
                WHERE agent = p_agents[1] AND priority = p_priority AND lane = 0 AND run_at BETWEEN p_first_at AND p_now
                    AND p_handles -> p_agents[1] ?| ARRAY[type, '*'] AND (mailbox = ANY (v_crowded)) IS NOT TRUE
                ORDER BY run_at, id LIMIT v_look FOR UPDATE SKIP LOCKED);
            v_has_more := cardinality(v_locked) = v_look;
        ELSE
            v_turns := postbus._take_turns(p_agents, p_priority, p_resumes, p_handles, v_look, v_crowded, p_limits,
                (v_look - 1) / p_room + 1, p_now, turn);
            v_locked := coalesce(v_turns.ids, '{}');
            v_has_more := v_turns.has_more;
            v_rooms := v_turns.rooms;
            v_passed := v_passed + v_turns.passed;
            turn := v_turns.turn;
            again_at := least(again_at, v_turns.again_at);
        END IF;
        budget := budget - cardinality(v_locked);
        v_ids := '{}';

        IF cardinality(v_locked) > 0 THEN
            v := postbus._admit(v_locked, p_now);
            again_at := least(again_at, v.again_at);
            v_parked_in := coalesce(v.parked_in, v_parked_in);
            v_has_more := v_has_more AND NOT v.has_missed_mail;
            v_ids := CASE WHEN v_rooms IS NULL THEN v.ids ELSE postbus._within_rooms(v.ids, v_rooms) END;
            IF p_first_at IS NULL THEN
                IF cardinality(v_ids) >= p_room THEN
                    turn := v_turns.lanes[array_position(v_locked, v_ids[p_room])];
                END IF;
                IF cardinality(v.ids) < cardinality(v_locked) AND NOT v.has_missed_mail THEN
                    SELECT c.budget, least(_fill_room.again_at, c.again_at) INTO budget, again_at FROM postbus._clear_lanes(
                        v_locked, v_turns.agents, v_turns.lanes, v.ids, p_priority, p_handles, p_now, budget) c;
                END IF;
            END IF;
            v_ids := v_ids[:p_room];
            IF v.has_suspects THEN
                WITH crashed AS (
                    SELECT id FROM postbus._deliveries WHERE id = ANY (v_ids) AND crashes >= 3
                ), put_off AS (
                    UPDATE postbus._deliveries SET run_at = p_now + interval '250ms'
                    WHERE id = ANY (array(SELECT id FROM crashed ORDER BY id OFFSET suspects)) RETURNING id
                )
                SELECT array(SELECT unnest(v_ids) EXCEPT SELECT id FROM put_off),
                    greatest(suspects - (SELECT count(*) FROM crashed), 0)
                INTO v_ids, suspects;
                again_at := least(again_at, p_now + interval '250ms');
            END IF;
        END IF;

        IF cardinality(v_ids) > 0 THEN
            claimed := claimed || array(SELECT c FROM postbus._start_runs(v_ids, true, p_worker, p_token, p_now) c);
            p_room := p_room - cardinality(v_ids);
            IF p_limits.name IS NOT NULL THEN
                PERFORM postbus._count_starts(p_limits, v_ids, p_now);
            END IF;
        END IF;
        EXIT WHEN NOT v_has_more;
        IF v_passed >= 200 THEN             -- a crowd of tenants at their limits is passed a part at a time
            again_at := least(again_at, p_now + interval '50ms');
            EXIT;
        END IF;
        -- Where rows were parked or lost, look further ahead, to get past a long queue for one key.
        v_look := CASE WHEN cardinality(v_ids) >= greatest(cardinality(v_locked), 1) THEN p_room
            ELSE least(v_look * 4, greatest(budget, 100)) END;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION postbus._admit(
    p_locked bigint[], p_now timestamptz,
    OUT ids bigint[], OUT parked_in integer[], OUT has_suspects boolean, OUT has_missed_mail boolean,
    OUT again_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    v_task_ids text[];
    v_agents text[];                        -- those of the rows that have yet to take their mailboxes
    v_agent text;
    v_is_contested boolean;                 -- some row is not alone in its mailbox
    v_behind bigint[];
    v record;
BEGIN
    SELECT coalesce(array_agg(id) FILTER (WHERE won), '{}'), array_agg(task_id) FILTER (WHERE task_id IS NOT NULL),
        array_agg(DISTINCT agent) FILTER (WHERE won AND mailbox IS NOT NULL AND NOT held), bool_or(crashes >= 3)
    INTO ids, v_task_ids, v_agents, has_suspects FROM (
        SELECT * FROM unnest(p_locked) given (id), LATERAL (
            SELECT agent, mailbox, held, crashes, task_id,
                mailbox IS NULL OR pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), mailbox) AS won
            FROM postbus._deliveries d WHERE d.id = given.id OFFSET 0) d OFFSET 0) tried;
    IF cardinality(ids) < cardinality(p_locked) THEN
        again_at := p_now + interval '5ms';
    END IF;
    IF v_task_ids IS NOT NULL THEN
        p_locked := ids;
        ids := postbus._drop_halted(ids, v_task_ids, p_now);
        IF cardinality(ids) < cardinality(p_locked) THEN
            again_at := p_now;
        END IF;
    END IF;
    has_missed_mail := false;
    IF v_agents IS NULL THEN
        RETURN;
    END IF;

    FOREACH v_agent IN ARRAY v_agents LOOP
        CONTINUE WHEN NOT EXISTS (SELECT FROM postbus._missed_mail(v_agent));
        CONTINUE WHEN postbus._catch_up(v_agent);
        ids := array(SELECT id FROM unnest(ids) given (id)
            WHERE (SELECT agent FROM postbus._deliveries d WHERE d.id = given.id) <> v_agent);
        has_missed_mail := true;
        again_at := least(again_at, p_now + interval '10ms');
    END LOOP;

    -- A new statement has a new snapshot, taken with the mailbox locks held.
    SELECT true INTO v_is_contested FROM postbus._deliveries d
    WHERE id = ANY (ids) AND mailbox + 0 IS NOT NULL AND NOT held AND (
        EXISTS (SELECT FROM postbus._mailbox_queue(d.agent, d.tenant, d.key) OFFSET 1)
        OR (SELECT held FROM postbus._deliveries h
            WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND held))
    LIMIT 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT coalesce(array_agg(id) FILTER (WHERE is_head), '{}'), array_agg(id) FILTER (WHERE NOT is_head)
    INTO ids, v_behind FROM unnest(ids) given (id), LATERAL (
        SELECT mailbox IS NULL OR held
            OR d.id = (SELECT h.id FROM postbus._mailbox_head(d.agent, d.tenant, d.key, p_now) h) AS is_head
        FROM postbus._deliveries d WHERE d.id = given.id OFFSET 0) rows;
    IF v_behind IS NULL THEN
        RETURN;
    END IF;
    WITH parked AS (
        UPDATE postbus._deliveries SET state = 'parked' WHERE id = ANY (v_behind)
        RETURNING agent, tenant, key, mailbox, task_id
    ), held_up AS (                         -- for _wake_idle_waiters
        INSERT INTO postbus._stall_checks (task_id)
        SELECT task_id FROM (SELECT DISTINCT agent, tenant, key, task_id FROM parked WHERE task_id IS NOT NULL) p
        WHERE (SELECT h.state = 'dead' AND h.task_id = p.task_id FROM postbus._deliveries h
            WHERE h.agent = p.agent AND h.tenant = p.tenant AND h.key = p.key AND h.held)
    )
    SELECT array_agg(agent) AS agents, array_agg(tenant) AS tenants, array_agg(key) AS keys,
        array_agg(mailbox) AS mailboxes
    INTO v FROM (SELECT DISTINCT agent, tenant, key, mailbox FROM parked) p;
    parked_in := v.mailboxes;
    -- A late commit can put a parked row at the head, with no ready row left to wake it.
    v_behind := postbus._wake_heads(v.agents, v.tenants, v.keys);
    IF v_behind IS NOT NULL THEN
        PERFORM postbus._notify_unclaimed(v_behind);
        again_at := p_now;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._start_runs(
    p_ids bigint[], p_are_checked boolean, p_worker text, p_token bigint, p_now timestamptz
) RETURNS SETOF postbus._claimed LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY WITH taken AS (
        UPDATE postbus._deliveries d SET state = 'running', worker = p_worker, token = p_token # id,
            held = mailbox IS NOT NULL, stale = false, runs = runs + 1, started_at = p_now
        WHERE id = ANY (p_ids)
            AND (p_are_checked OR crashes < 3 AND (mailbox IS NULL AND task_id IS NULL
                OR EXISTS (SELECT FROM postbus._may_start(ROW(d.*)::postbus._deliveries, p_now))))
        RETURNING *
    )
    SELECT c.* FROM taken d, postbus._claim_row(ROW(d.*)::postbus._deliveries) c;
END $$;

CREATE OR REPLACE FUNCTION postbus._as_claimed(
    d postbus._deliveries, topic text, key text, sender text, depth integer, trace text, payload text,
    untyped boolean, unchecked text, ordinal bigint, state text
) RETURNS SETOF postbus._claimed LANGUAGE sql IMMUTABLE AS $$
    SELECT d.id, d.token, d.mailbox, d.agent, d.key, d.type, d.message_id, d.task_id, d.attempts, d.runs, d.crashes,
        d.priority, d.wants_reply, d.after_end, topic, coalesce(key, d.key), sender, coalesce(depth, 0),
        CASE WHEN octet_length(payload) <= 4096 THEN payload END,
        ordinal, CASE WHEN octet_length(state) <= 4096 THEN state END, octet_length(state) > 4096,
        d.run_at, trace, untyped, unchecked, d.stopping, d.tenant, NULL::postbus._commit_notes
$$;

CREATE OR REPLACE FUNCTION postbus._claim_row(d postbus._deliveries) RETURNS SETOF postbus._claimed LANGUAGE sql STABLE AS $$
    SELECT c.* FROM (SELECT) one LEFT JOIN LATERAL (
        SELECT topic, key, sender, depth, trace, payload, untyped, unchecked FROM postbus.outbox
        WHERE message_id = d.message_id OFFSET 0
    ) m ON true LEFT JOIN LATERAL (
        SELECT ordinal, state FROM postbus._states
        WHERE d.mailbox IS NOT NULL AND agent = d.agent AND tenant = d.tenant AND key = d.key OFFSET 0
    ) s ON true,
        postbus._as_claimed(d, m.topic, m.key, m.sender, m.depth, m.trace, m.payload, m.untyped, m.unchecked,
            s.ordinal, s.state) c
$$;

CREATE OR REPLACE FUNCTION postbus._given(p_value jsonb, p_mask jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_parts jsonb := coalesce(p_mask -> 0, p_mask);
BEGIN
    IF p_mask IS NOT NULL AND jsonb_typeof(p_value) = 'object' THEN
        RETURN (SELECT coalesce(jsonb_object_agg(key, postbus._given(value, v_parts -> key)), '{}')
            FROM jsonb_each(p_value) WHERE v_parts -> key IS DISTINCT FROM 'true');
    ELSIF p_mask IS NOT NULL AND jsonb_typeof(p_value) = 'array' THEN
        RETURN (
            SELECT coalesce(jsonb_agg(item
                ORDER BY CASE jsonb_typeof(p_mask) WHEN 'array' THEN item::text END COLLATE "C", place), '[]')
            FROM jsonb_array_elements(p_value) WITH ORDINALITY e (value, place),
                postbus._given(value, v_parts -> (place - 1)::text) item);
    END IF;
    RETURN p_value;
END $$;

CREATE OR REPLACE FUNCTION postbus._differ(a jsonb, b jsonb, a_mask jsonb, b_mask jsonb, p_depth integer) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF a = b OR (a IS NULL OR a_mask = 'true') AND (b IS NULL OR b_mask = 'true') THEN
        RETURN false;
    ELSIF jsonb_typeof(a) IS DISTINCT FROM jsonb_typeof(b) OR jsonb_typeof(a) NOT IN ('object', 'array')
        OR coalesce(a_mask, b_mask) IS NULL OR p_depth > 100
    THEN
        RETURN true;
    ELSIF jsonb_typeof(a) = 'array' AND jsonb_array_length(a) <> jsonb_array_length(b) THEN
        RETURN true;
    ELSIF 'array' IN (jsonb_typeof(a_mask), jsonb_typeof(b_mask)) THEN
        RETURN postbus._given(a, CASE jsonb_typeof(a_mask) WHEN 'array' THEN a_mask ELSE b_mask END)
            <> postbus._given(b, CASE jsonb_typeof(b_mask) WHEN 'array' THEN b_mask ELSE a_mask END);
    END IF;
    RETURN EXISTS (
        SELECT FROM postbus._parts(a) x FULL JOIN postbus._parts(b) y USING (name)
        WHERE postbus._differ(x.part, y.part, CASE a_mask WHEN 'true' THEN a_mask ELSE a_mask -> name END,
            CASE b_mask WHEN 'true' THEN b_mask ELSE b_mask -> name END, p_depth + 1));
END $$;

CREATE OR REPLACE FUNCTION postbus._parts(p_value jsonb) RETURNS TABLE (name text, part jsonb) LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM jsonb_each(CASE jsonb_typeof(p_value) WHEN 'object' THEN p_value END)
    UNION ALL
    SELECT (place - 1)::text, item
    FROM jsonb_array_elements(CASE jsonb_typeof(p_value) WHEN 'array' THEN p_value END) WITH ORDINALITY e (item, place)
$$;

CREATE OR REPLACE FUNCTION postbus._given_digest(p_type text, p_topic text, p_payload text, p_origin jsonb) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(p_origin ->> 'digest', encode(sha256(convert_to(jsonb_build_array(
        p_type, p_topic, postbus._given(postbus._jsonb(p_payload), p_origin -> 'unset'))::text, 'UTF8')), 'hex'))
$$;

CREATE OR REPLACE FUNCTION postbus._conflict(p_messages postbus._outgoing[]) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    m postbus._outgoing;
    s postbus.outbox;
    ours jsonb;
    theirs jsonb;
    v_is_rewritten boolean;
    v_other text;
BEGIN
    FOREACH m IN ARRAY p_messages LOOP
        SELECT * INTO s FROM postbus.outbox WHERE message_id = m.message_id;
        CONTINUE WHEN NOT FOUND;
        IF s.tenant <> postbus._tenant_of(m.tenant, m.message_id, m.task_id, m.caused_by) THEN
            RETURN postbus._taken_by_another(m.message_id, m.task_id);
        END IF;
        ours := m.settings::jsonb -> 'origin';
        CONTINUE WHEN ours IS NULL;
        theirs := coalesce(s.origin::jsonb, '{"unset": true, "inherits_key": true}');
        v_is_rewritten := ours ? 'digest' OR theirs ? 'digest';
        v_other := CASE
            WHEN s.task_id IS DISTINCT FROM m.task_id THEN 'task'
            WHEN s.recipient IS DISTINCT FROM m.recipient THEN 'recipient'
            WHEN s.key <> m.key AND (s.key <> coalesce(s.task_id, 'default') AND NOT theirs ? 'inherits_key'
                OR m.key <> coalesce(m.task_id, 'default') AND NOT ours ? 'inherits_key') THEN 'key'
            WHEN s.origin IS NULL AND m.settings::jsonb ? 'checked' THEN NULL
            WHEN s.type <> m.type THEN 'type'
            WHEN s.topic <> m.topic THEN 'topic'
            WHEN s.payload = m.payload THEN NULL
            WHEN v_is_rewritten OR postbus._differ(
                postbus._jsonb(s.payload), postbus._jsonb(m.payload), theirs -> 'unset', ours -> 'unset', 0)
            THEN 'payload' END;
        IF v_other IN ('type', 'topic', 'payload') AND v_is_rewritten THEN
            CONTINUE WHEN postbus._given_digest(s.type, s.topic, s.payload, theirs)
                = postbus._given_digest(m.type, m.topic, m.payload, ours);
        END IF;
        IF v_other IS NOT NULL THEN
            RETURN format('The %s belongs to a message with another %s. Nothing was published. Give other content an '
                'id of its own; a repeat must be the same as the first.',
                CASE WHEN m.message_id = 'postbus.start:' || m.task_id THEN 'task id ' || quote_literal(m.task_id)
                    ELSE 'id ' || quote_literal(m.message_id) END, v_other);
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION postbus._refuse_conflict(p_messages postbus._outgoing[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_conflict text := postbus._conflict(p_messages);
BEGIN
    IF v_conflict IS NOT NULL THEN
        RAISE EXCEPTION USING ERRCODE = 'PB422', MESSAGE = v_conflict;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._signal_conflicts(p_task_id text, p_name text, p_id text, p_value text, p_unset text)
RETURNS boolean LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT postbus._differ(
        postbus._jsonb(value), postbus._jsonb(p_value), coalesce(unset, 'true')::jsonb, p_unset::jsonb, 0)
    FROM postbus._signals WHERE (task_id, name, signal_id) = (p_task_id, p_name, p_id)
$$;

CREATE OR REPLACE FUNCTION postbus._publish_batch(p_messages postbus._outgoing[]) RETURNS integer
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
BEGIN
    RETURN cardinality(postbus._relay_batch(p_messages, true));
END $$;

CREATE OR REPLACE FUNCTION postbus._publish_in_transaction(p_messages postbus._outgoing[]) RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off AS $$
DECLARE
    v_conflict text := CASE WHEN p_messages[1].task_id IS NOT NULL THEN postbus._foreign_task(p_messages[:1]) END;
    v_tenant text := postbus._tenant_of(
        p_messages[1].tenant, p_messages[1].message_id, p_messages[1].task_id, p_messages[1].caused_by);
BEGIN
    IF v_tenant <> '' THEN
        v_conflict := coalesce(v_conflict, postbus._being_erased(ARRAY[v_tenant]));
    END IF;
    IF v_conflict IS NULL AND postbus._relay_batch(p_messages, true, false) IS NULL THEN
        RETURN postbus._conflict(p_messages);
    END IF;
    RETURN v_conflict;
END $$;

CREATE OR REPLACE FUNCTION postbus._unchecked(settings text, sender text, recipient text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN sender = 'postbus' OR settings::json -> 'checked' IS NOT NULL THEN NULL
        WHEN recipient IS NULL THEN 'publish' ELSE 'send' END
$$;

CREATE OR REPLACE FUNCTION postbus._relay_batch(p_messages postbus._outgoing[], p_notify boolean, p_compare boolean DEFAULT true)
RETURNS bigint[] LANGUAGE plpgsql SET enable_nestloop = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz;
    v_recipients postbus._recipient[];
    v_ready bigint[];
    v_opens_task boolean;
    v_dropped text[];
    v_notified bigint;
    v_stored bigint;
    v_tenants text[];                       -- of the messages from outside
BEGIN
    IF cardinality(p_messages) = 1 THEN
        v_recipients := postbus._simple_recipients(p_messages[1]);
        IF v_recipients IS NOT NULL THEN
            v_ready := postbus._relay_one(p_messages[1], v_recipients, p_notify, NULL, NULL);
            IF v_ready IS NULL AND p_compare THEN
                PERFORM postbus._refuse_conflict(p_messages);
            ELSIF v_ready IS NOT NULL AND v_recipients[1].tenant <> '' AND p_messages[1].sender IS NULL THEN
                PERFORM postbus._refuse_erased(ARRAY[v_recipients[1].tenant]);
            END IF;
            RETURN v_ready;
        END IF;
    END IF;
    v_now := postbus._clock();
    WITH stored AS (
        INSERT INTO postbus.outbox (
            message_id, task_id, topic, key, type, payload, recipient, priority, sender, sender_key,
            caused_by, depth, after_end, wants_reply, trace, dropped, published_at, due_at, untyped, origin,
            unchecked, tenant)
        SELECT message_id, task_id, topic, key, type, payload, recipient, coalesce(priority, 0), sender,
            sender_key, caused_by, coalesce(depth, 0), after_end IS TRUE, wants_reply IS TRUE, trace, dropped,
            v_now, v_now + make_interval(secs => delay), settings::json -> 'untyped' IS NOT NULL,
            settings::json ->> 'origin', postbus._unchecked(settings, sender, recipient),
            postbus._tenant_of(tenant, message_id, task_id, caused_by)
        FROM unnest(p_messages)
        ON CONFLICT DO NOTHING
        RETURNING position, message_id, task_id, topic, key, type, recipient, priority, sender, sender_key,
            after_end, wants_reply, due_at, dropped, tenant
    ), routes AS MATERIALIZED (
        SELECT * FROM (SELECT DISTINCT type, topic, recipient FROM stored) k,
            LATERAL (SELECT * FROM postbus._routes(k.type, k.topic, k.recipient) OFFSET 0) r
    ), routed AS (
        SELECT DISTINCT ON (position, agent, key) * FROM (
            SELECT m.position, m.message_id, m.task_id, m.topic, m.type, m.priority, m.sender, m.after_end,
                m.wants_reply, m.due_at, m.tenant, r.agent, r.per, r.counts,
                postbus._instance(r.per, r.instance, m.key, m.task_id) AS key
            FROM stored m LEFT JOIN routes r
                ON (r.type, r.topic, coalesce(r.recipient, '')) = (m.type, m.topic, coalesce(m.recipient, ''))
                AND NOT postbus._is_own_publish(r.agent, r.per, postbus._instance(r.per, r.instance, m.key, m.task_id),
                    m.message_id, m.task_id, m.recipient, m.sender, m.sender_key)
            WHERE m.dropped IS NULL) matched
        ORDER BY position, agent, key, counts DESC
    ), delivered AS (
        -- A mailbox's later rows start parked: whoever ends the first one wakes the next.
        INSERT INTO postbus._deliveries (
            message_id, task_id, agent, tenant, key, type, mailbox, priority, after_end, wants_reply,
            place, queued_at, due_at, run_at, state)
        SELECT message_id, task_id, agent, tenant, key, type, mailbox, priority, after_end, wants_reply,
            position, v_now, due_at, coalesce(due_at, v_now),
            CASE WHEN mailbox IS NOT NULL AND due_at IS NULL
                AND row_number() OVER (PARTITION BY queue, agent, tenant, key, due_at ORDER BY position) > 1
                THEN 'parked' ELSE 'ready' END
        FROM (
            SELECT *, CASE WHEN per IS NOT NULL THEN postbus._mailbox(agent, tenant, key) END AS mailbox,
                CASE WHEN per IS NULL THEN position ELSE postbus._mailbox(agent, tenant, key) END AS queue
            FROM routed WHERE agent IS NOT NULL) owed
        ORDER BY position
        RETURNING id, agent, state
    ), unrouted AS (
        INSERT INTO postbus._unrouted (position, message_id, topic, type, overheard, routing_version)
        SELECT position, message_id, topic, type, count(agent) > 0,
            (SELECT coalesce(max(routing_version), 0) FROM postbus._agents)
        FROM routed
        WHERE sender IS DISTINCT FROM 'postbus' AND EXISTS (SELECT FROM routed WHERE counts IS NOT TRUE)
        GROUP BY position, message_id, topic, type HAVING bool_or(counts) IS NOT TRUE
    )
    SELECT array_agg(id), (SELECT count(*) FROM stored),
        EXISTS (SELECT FROM stored WHERE postbus._opens_task(message_id, task_id, sender)),
        (SELECT array_agg(message_id) FROM stored WHERE dropped IS NOT NULL),
        (SELECT array_agg(tenant) FROM stored WHERE tenant <> '' AND sender IS NULL),
        (SELECT count(postbus._notify(agent, count)) FROM (
            SELECT agent, count(*) FROM delivered WHERE p_notify AND state = 'ready' GROUP BY agent) agents)
    INTO v_ready, v_stored, v_opens_task, v_dropped, v_tenants, v_notified
    FROM delivered WHERE state = 'ready';

    IF v_tenants IS NOT NULL THEN
        PERFORM postbus._refuse_erased(v_tenants);
    END IF;
    IF v_stored < cardinality(p_messages) AND p_compare THEN
        PERFORM postbus._refuse_conflict(p_messages);
    END IF;
    IF v_dropped IS NOT NULL THEN
        PERFORM postbus._record_drops(v_dropped);
    END IF;
    IF v_opens_task THEN
        PERFORM postbus._open_tasks(p_messages, v_now);
    END IF;
    RETURN v_ready;
END $$;

CREATE OR REPLACE FUNCTION postbus._finish(
    p_finished postbus._finished[], OUT accepted bigint[], OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_ids bigint[];
    v_tokens bigint[];
    v_messages postbus._outgoing[];
    v_agents text[];                        -- with the next two, the mailboxes that may have a row to wake
    v_tenants text[];
    v_keys text[];
    v_requests text[];
    v_effects postbus._task_effect[];
    v_bills postbus._bill[];
    v_spent postbus._usage[];
    d postbus._deliveries;
BEGIN
    -- "= ANY", not a join: with statistics from an empty table, a join reads the whole backlog.
    SELECT array_agg(id), array_agg(token) INTO v_ids, v_tokens FROM unnest(p_finished);
    WITH done AS (
        DELETE FROM postbus._deliveries g USING unnest(p_finished) p
        WHERE g.id = ANY (v_ids) AND g.token = p.token AND NOT stale
            AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.after_end)))
        RETURNING p.*, message_id, task_id, agent, tenant, key, attempts, started_at, worker, wants_reply,
            g.mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._parked_in(g.mailbox)) AS has_parked
    ), logged AS (
        INSERT INTO postbus.inbox (
            delivery_id, started_at, handled_at, ordinal, attempts, message_id, agent, key, task_id, worker,
            reply, reply_type, reply_dropped, tenant)
        SELECT id, started_at, v_now, ordinal, attempts + 1, message_id, agent, key, task_id, worker,
            reply, reply_type, reply_dropped, tenant
        FROM done
    ), saved AS (
        INSERT INTO postbus._states AS old (updated_at, ordinal, agent, tenant, key, state)
        SELECT v_now, ordinal, agent, tenant, key, state FROM done WHERE ordinal IS NOT NULL
        ON CONFLICT (agent, tenant, key) DO UPDATE SET
            ordinal = excluded.ordinal, state = coalesce(excluded.state, old.state),
            updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END
    )
    SELECT array_agg(id), array(SELECT unnest(messages) FROM done WHERE messages IS NOT NULL),
        array_agg(agent) FILTER (WHERE has_parked), array_agg(tenant) FILTER (WHERE has_parked),
        array_agg(key) FILTER (WHERE has_parked), array_agg(message_id) FILTER (WHERE wants_reply),
        array_agg(ROW(task_id, outcome, result, cardinality(messages), message_id ^@ 'postbus.undo:' OR NOT EXISTS (
            SELECT FROM unnest(messages) o WHERE o.task_id = done.task_id AND o.delay IS NULL),
            CASE outcome WHEN 'failed' THEN array(SELECT o.message_id FROM unnest(messages) o) END)::postbus._task_effect
        ) FILTER (WHERE task_id IS NOT NULL),
        array_agg(ROW(tenant, task_id, agent, key, started_at, charges)::postbus._bill) FILTER (WHERE charges IS NOT NULL)
    INTO accepted, v_messages, v_agents, v_tenants, v_keys, v_requests, v_effects, v_bills FROM done;

    v_spent := postbus._store_charges(v_bills);
    IF v_agents IS NOT NULL THEN
        fresh := postbus._wake_heads(v_agents, v_tenants, v_keys);
    END IF;
    IF cardinality(v_messages) > 0 THEN
        fresh := fresh || postbus._relay_batch(v_messages, false);
    END IF;
    IF v_requests IS NOT NULL THEN
        PERFORM postbus._announce_answers(v_requests);
    END IF;
    -- What is ours but was refused goes back, to run on the new state or to be withdrawn. What it spent is spent.
    IF cardinality(accepted) IS DISTINCT FROM cardinality(v_ids) THEN
        FOR d IN SELECT * FROM postbus._deliveries WHERE id = ANY (v_ids) AND token = ANY (v_tokens) FOR UPDATE LOOP
            v_spent := v_spent || postbus._store_charges((
                SELECT array_agg(ROW(d.tenant, d.task_id, d.agent, d.key, d.started_at, charges)::postbus._bill)
                FROM unnest(p_finished) WHERE token = d.token AND charges IS NOT NULL));
            fresh := fresh || postbus._end_unfinished(d, CASE WHEN d.stale THEN 'release' ELSE 'stop' END, 0, NULL, NULL);
        END LOOP;
    END IF;
    IF v_effects IS NOT NULL OR v_spent IS NOT NULL THEN
        paused := postbus._apply_effects(v_effects, v_spent);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._finish_in_session(p_finished postbus._finished[]) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
BEGIN
    -- The locks last until the client sends COMMIT, which a frozen client never does.
    PERFORM set_config('idle_in_transaction_session_timeout', '10s', true);
    PERFORM postbus._lock_mailboxes(ARRAY[p_finished[1].mailbox]);
    SELECT * INTO v FROM postbus._finish(p_finished);
    PERFORM postbus._notify_unclaimed(v.fresh);
    RETURN v.accepted IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION postbus._commit_and_claim(
    p_worker text, p_epoch integer,
    p_steps postbus._step_write[], p_finished postbus._finished[], p_unfinished postbus._unfinished[],
    p_token bigint, p_want integer, p_agents text[], p_since timestamptz[], p_after bigint[], p_limited text[],
    p_suspects integer, p_turns text DEFAULT NULL
) RETURNS SETOF postbus._claimed LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_handles jsonb;
    v_now timestamptz;
    v_fresh bigint[];                       -- the deliveries that this call made ready
    v_is_hop boolean;
    v_called boolean;                       -- an assignment calls a function at less cost than PERFORM
    v_stored record;
    v_ended record;
    v_finished record;
    v_due bigint[];
    v_taken integer := 0;
    v_claim record;
    notes postbus._commit_notes;
    c postbus._claimed;
    u postbus._unfinished;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE EXCEPTION USING ERRCODE = 'PB003', MESSAGE = 'Postbus needs READ COMMITTED. Run: '
            'ALTER ROLE CURRENT_USER SET default_transaction_isolation = ''read committed''';
    ELSIF current_setting('transaction_read_only') = 'on' THEN
        PERFORM postbus._check_primary();
    END IF;
    -- Eviction and _reconnect_worker take this lock alone. An advisory lock writes nothing, so an idle call is free.
    v_called := pg_advisory_xact_lock_shared(hashtext('postbus.worker'), hashtext(p_worker)) IS NULL;
    SELECT handles INTO v_handles FROM postbus._workers WHERE name = p_worker AND epoch = coalesce(p_epoch, epoch);
    IF NOT FOUND THEN
        RAISE EXCEPTION USING ERRCODE = 'PB002', MESSAGE = 'This worker was evicted, or has reconnected since.';
    END IF;

    IF cardinality(p_finished) = 1 AND p_unfinished IS NULL THEN
        v_called := pg_advisory_xact_lock(hashtext('postbus.mailbox'), p_finished[1].mailbox) IS NULL;
        v_is_hop := cardinality(p_finished[1].messages) = 1 AND p_steps IS NULL
            AND p_finished[1].outcome IS DISTINCT FROM 'failed' AND p_want > 0 AND p_since IS NULL AND p_limited IS NULL;
    ELSIF p_finished IS NOT NULL OR p_unfinished IS NOT NULL THEN
        PERFORM postbus._lock_mailboxes(array(
            SELECT mailbox FROM unnest(p_finished) UNION ALL SELECT mailbox FROM unnest(p_unfinished)));
    END IF;
    IF p_steps IS NOT NULL THEN
        v_stored := postbus._store_steps(p_steps);
        v_fresh := v_stored.fresh;
        notes := (NULL, v_stored.refused, v_stored.waits, v_stored.paused, NULL, v_stored.halted, NULL)
            ::postbus._commit_notes;
    END IF;
    FOREACH u IN ARRAY coalesce(p_unfinished, '{}') LOOP
        v_ended := postbus._commit_unfinished(u);
        v_fresh := v_fresh || v_ended.fresh;
        notes.paused := notes.paused || v_ended.paused;
    END LOOP;
    IF p_finished IS NOT NULL THEN
        IF cardinality(p_finished) = 1 THEN
            v_finished := postbus._finish_one(p_finished[1], v_is_hop IS TRUE);
        ELSE
            v_finished := postbus._finish(p_finished);
        END IF;
        v_fresh := v_fresh || v_finished.fresh;
        notes.paused := notes.paused || v_finished.paused;
        IF v_is_hop AND v_finished.accepted IS NOT NULL THEN
            c := postbus._hand_off(p_finished[1].messages[1], p_worker, v_handles, p_token, p_agents);
            IF c.id IS NULL THEN
                v_fresh := v_fresh || postbus._relay_batch(p_finished[1].messages, false);
            ELSE
                RETURN NEXT c;
                p_want := 0;
            END IF;
        END IF;
    END IF;

    IF p_want > 0 THEN
        v_now := postbus._clock();
        IF p_limited IS NULL THEN
            v_due := postbus._lock_due(v_handles, p_want, p_agents, p_since, p_after, v_now);
        END IF;
        IF cardinality(v_due) > 0 THEN
            RETURN QUERY SELECT * FROM postbus._start_runs(v_due, false, p_worker, p_token, v_now);
            GET DIAGNOSTICS v_taken = ROW_COUNT;
            p_want := p_want - v_taken;
        END IF;
        IF p_want = 0 THEN
            notes.swept_at := v_now;
        ELSIF v_taken IS DISTINCT FROM cardinality(v_due) OR postbus._has_timer(p_agents, v_now) THEN
            v_claim := postbus._claim(
                p_worker, v_handles, p_token, p_want, p_agents, p_since, p_limited, p_suspects, p_turns::jsonb);
            notes.turns := v_claim.turns;
            notes.next_in := v_claim.next_in;
            RETURN QUERY SELECT * FROM unnest(v_claim.claimed);
        END IF;
    END IF;
    IF v_fresh IS NOT NULL AND (v_fresh = v_due AND v_taken = cardinality(v_due)) IS NOT TRUE THEN
        PERFORM postbus._notify_unclaimed(v_fresh);
    END IF;
    c := NULL;
    c.notes := notes;
    RETURN NEXT c;
END $$;

CREATE OR REPLACE FUNCTION postbus._refuse_commit() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'postbus: a handler''s SQL commits only with the handler' USING ERRCODE = 'PB010';
END $$;

CREATE OR REPLACE FUNCTION postbus._open_session(p_is_pooled boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_kept jsonb;
BEGIN
    IF p_is_pooled THEN
        v_kept := (SELECT jsonb_object_agg(name, current_setting(name))
            FROM unnest('{application_name,client_encoding,DateStyle,TimeZone}'::text[]) name);
    END IF;
    RESET ROLE;
    RESET ALL;
    DISCARD TEMP;
    IF p_is_pooled THEN
        PERFORM set_config(key, value, false) FROM jsonb_each_text(v_kept);
    END IF;
    -- COMMIT runs each held cursor to its end. So while this one is open, the transaction can only roll back.
    EXECUTE 'DECLARE postbus_guard NO SCROLL CURSOR WITH HOLD FOR SELECT postbus._refuse_commit()';
END $$;

CREATE OR REPLACE FUNCTION postbus._close_session() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE 'CLOSE postbus_guard';
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._publish_plain_messages(
    p_type text, p_topic text, p_ids text[], p_keys text[], p_payloads text[]
) RETURNS void LANGUAGE plpgsql SET lock_timeout = '50ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_routes postbus._route[] := array(SELECT r::postbus._route FROM postbus._routes(p_type, p_topic, NULL) r);
    route postbus._route;
    v_is_plain boolean;
    v_positions bigint[];
    v_served text[];
    v_parked boolean[];
    v_called boolean;                       -- an assignment calls a function at less cost than PERFORM
BEGIN
    FOREACH route IN ARRAY v_routes LOOP
        v_is_plain := route.instance IS NULL AND (route.counts OR v_is_plain) AND v_is_plain IS NOT FALSE;
    END LOOP;
    IF v_is_plain IS NOT TRUE THEN
        PERFORM postbus._relay_batch(array(
            SELECT json_populate_record(NULL::postbus._outgoing, json_build_object(
                'message_id', id, 'type', p_type, 'topic', p_topic, 'key', key, 'payload', payload))
            FROM unnest(p_ids, p_keys, p_payloads) m (id, key, payload)), true);
        RETURN;
    END IF;

    WITH stored AS (
        INSERT INTO postbus.outbox (
            message_id, key, payload, topic, type, published_at, priority, depth, after_end, wants_reply, untyped,
            unchecked)
        SELECT unnest(p_ids), unnest(p_keys), unnest(p_payloads), p_topic, p_type, v_now, 0, 0, false, false, false,
            'publish'
        RETURNING position
    )
    SELECT array(SELECT position FROM stored) INTO v_positions;
    FOREACH route IN ARRAY v_routes LOOP
        CONTINUE WHEN route.agent = ANY (v_served);
        v_served := v_served || route.agent;
        -- A mailbox's later rows start parked: whoever ends the first one wakes the next.
        v_parked := NULL;
        IF route.per IS NOT NULL AND cardinality(p_ids) > 1 THEN
            v_parked := array(SELECT row_number() OVER (PARTITION BY key COLLATE "C" ORDER BY place) > 1
                FROM unnest(p_keys) WITH ORDINALITY k (key, place) ORDER BY place);
        END IF;
        INSERT INTO postbus._deliveries (
            message_id, key, place, agent, type, mailbox, queued_at, run_at, state, priority, after_end,
            wants_reply)
        SELECT id, key, place, route.agent, p_type,
            CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, '', key) END,
            v_now, v_now, CASE WHEN is_parked THEN 'parked' ELSE 'ready' END, 0, false, false
        FROM (SELECT unnest(p_ids), unnest(p_keys), unnest(v_positions), unnest(v_parked))
            m (id, key, place, is_parked);
        v_called := postbus._notify(
            route.agent, coalesce(cardinality(array_remove(v_parked, true)), cardinality(p_ids))) IS NULL;
    END LOOP;
END $$;

CREATE TYPE postbus._recipient AS (agent text, tenant text, key text, mailbox integer);

CREATE OR REPLACE FUNCTION postbus._simple_recipients(m postbus._outgoing) RETURNS postbus._recipient[] LANGUAGE plpgsql AS $$
DECLARE
    v_routes postbus._route[];
    route postbus._route;
    v_tenant text := m.tenant;
    v_key text;
    v_agents text[];
    v_found postbus._recipient[];
    v_counts boolean;
BEGIN
    IF m.dropped IS NOT NULL THEN
        RETURN NULL;
    ELSIF m.recipient IS NULL THEN
        v_routes := array(SELECT r::postbus._route FROM postbus._routes(m.type, m.topic, NULL) r);
    ELSE
        SELECT ARRAY[(name, per, NULL, true)::postbus._route] INTO v_routes
        FROM postbus._agent_for(m.recipient, m.type);
    END IF;
    IF v_tenant IS NULL THEN
        v_tenant := postbus._tenant_of(NULL, m.message_id, m.task_id, m.caused_by);
    END IF;
    FOREACH route IN ARRAY coalesce(v_routes, '{}') LOOP
        v_key := postbus._instance(route.per, route.instance, m.key, m.task_id);
        CONTINUE WHEN postbus._is_own_publish(
            route.agent, route.per, v_key, m.message_id, m.task_id, m.recipient, m.sender, m.sender_key);
        v_counts := v_counts OR route.counts;
        IF (route.agent = ANY (v_agents)) IS NOT TRUE THEN
            v_agents := v_agents || route.agent;
            v_found := v_found || (route.agent, v_tenant, v_key,
                CASE WHEN route.per IS NOT NULL THEN postbus._mailbox(route.agent, v_tenant, v_key) END
            )::postbus._recipient;
        ELSIF v_key <> v_found[array_position(v_agents, route.agent)].key THEN
            RETURN NULL;
        END IF;
    END LOOP;
    RETURN CASE WHEN v_counts THEN v_found END;
END $$;

CREATE OR REPLACE FUNCTION postbus._relay_one(
    m postbus._outgoing, p_recipients postbus._recipient[], p_notify boolean, p_worker text, p_token bigint
) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_due_at timestamptz := v_now + make_interval(secs => m.delay);
    r postbus._recipient;
    v_position bigint;
    v_id bigint;
    v_ids bigint[];
    v_called boolean;
BEGIN
    INSERT INTO postbus.outbox (
        message_id, task_id, topic, key, type, payload, recipient, priority, sender, sender_key,
        caused_by, depth, after_end, wants_reply, trace, published_at, due_at, untyped, origin, unchecked, tenant)
    VALUES (m.message_id, m.task_id, m.topic, m.key, m.type, m.payload, m.recipient, coalesce(m.priority, 0), m.sender,
        m.sender_key, m.caused_by, coalesce(m.depth, 0), m.after_end IS TRUE, m.wants_reply IS TRUE, m.trace,
        v_now, v_due_at, m.settings::json -> 'untyped' IS NOT NULL, m.settings::json ->> 'origin',
        postbus._unchecked(m.settings, m.sender, m.recipient), p_recipients[1].tenant)
    ON CONFLICT DO NOTHING RETURNING position INTO v_position;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    FOREACH r IN ARRAY p_recipients LOOP
        INSERT INTO postbus._deliveries (
            message_id, task_id, agent, tenant, key, type, mailbox, priority, after_end, wants_reply,
            place, queued_at, due_at, run_at, state, worker, token, held, runs, started_at)
        VALUES (m.message_id, m.task_id, r.agent, r.tenant, r.key, m.type, r.mailbox, coalesce(m.priority, 0),
            m.after_end IS TRUE, m.wants_reply IS TRUE, v_position, v_now, v_due_at, coalesce(v_due_at, v_now),
            CASE WHEN p_worker IS NULL THEN 'ready' ELSE 'running' END, p_worker, p_token,
            p_worker IS NOT NULL AND r.mailbox IS NOT NULL, (p_worker IS NOT NULL)::integer,
            CASE WHEN p_worker IS NOT NULL THEN v_now END)
        RETURNING id INTO v_id;             -- a publisher's role may read few other columns
        v_ids := v_ids || v_id;
        IF p_notify THEN
            v_called := postbus._notify(r.agent, 1) IS NULL;
        END IF;
    END LOOP;
    IF postbus._opens_task(m.message_id, m.task_id, m.sender) THEN
        PERFORM postbus._open_tasks(ARRAY[m], v_now);
    END IF;
    RETURN v_ids;
END $$;

CREATE OR REPLACE FUNCTION postbus._finish_one(
    one postbus._finished, p_keeps_messages boolean, OUT accepted bigint[], OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_dead_end boolean;
    v_failed_with text[];
    v_spent postbus._usage[];
    m postbus._outgoing;
    ended record;
BEGIN
    DELETE FROM postbus._deliveries g WHERE id = one.id AND token = one.token AND NOT stale
        AND (task_id IS NULL OR NOT EXISTS (SELECT FROM postbus._halted(g.task_id, g.after_end)))
    RETURNING message_id, task_id, agent, tenant, key, attempts, started_at, worker, wants_reply,
        mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._parked_in(g.mailbox)) AS has_parked
    INTO ended;
    IF NOT FOUND THEN
        fresh := (postbus._finish(ARRAY[one])).fresh;   -- which refuses the run too, and hands it back
        RETURN;
    END IF;
    accepted := ARRAY[one.id];
    INSERT INTO postbus.inbox (
        delivery_id, started_at, handled_at, ordinal, attempts, message_id, agent, key, task_id, worker,
        reply, reply_type, reply_dropped, tenant)
    VALUES (one.id, ended.started_at, v_now, one.ordinal, ended.attempts + 1, ended.message_id, ended.agent,
        ended.key, ended.task_id, ended.worker, one.reply, one.reply_type, one.reply_dropped, ended.tenant);
    IF one.ordinal IS NOT NULL THEN
        INSERT INTO postbus._states AS old (updated_at, ordinal, agent, tenant, key, state)
        VALUES (v_now, one.ordinal, ended.agent, ended.tenant, ended.key, one.state)
        ON CONFLICT (agent, tenant, key) DO UPDATE SET
            ordinal = excluded.ordinal, state = coalesce(excluded.state, old.state),
            updated_at = CASE WHEN excluded.state IS NULL THEN old.updated_at ELSE v_now END;
    END IF;
    IF one.charges IS NOT NULL THEN
        v_spent := postbus._store_charges(
            ARRAY[(ended.tenant, ended.task_id, ended.agent, ended.key, ended.started_at, one.charges)::postbus._bill]);
    END IF;
    IF ended.has_parked THEN
        fresh := postbus._wake_heads(ARRAY[ended.agent], ARRAY[ended.tenant], ARRAY[ended.key]);
    END IF;
    IF cardinality(one.messages) > 0 AND NOT p_keeps_messages THEN
        fresh := fresh || postbus._relay_batch(one.messages, false);
    END IF;
    IF ended.wants_reply THEN
        PERFORM postbus._announce_answers(ARRAY[ended.message_id]);
    END IF;
    IF ended.task_id IS NOT NULL THEN
        FOREACH m IN ARRAY coalesce(one.messages, '{}') LOOP
            v_dead_end := (m.task_id = ended.task_id AND m.delay IS NULL) IS NOT TRUE;
            EXIT WHEN NOT v_dead_end;
        END LOOP;
        IF one.outcome = 'failed' THEN
            v_failed_with := array(SELECT message_id FROM unnest(one.messages));
        END IF;
        paused := postbus._apply_effects(ARRAY[(ended.task_id, one.outcome, one.result, cardinality(one.messages),
            v_dead_end IS NOT FALSE OR ended.message_id ^@ 'postbus.undo:', v_failed_with)::postbus._task_effect], v_spent);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._hand_off(m postbus._outgoing, p_worker text, p_handles jsonb, p_token bigint, p_agents text[])
RETURNS postbus._claimed LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_recipients postbus._recipient[];
    r postbus._recipient;
    v_is_barred boolean;
    v_ids bigint[];
    c postbus._claimed;
BEGIN
    IF m.delay IS NOT NULL OR m.priority <> 0 OR postbus._opens_task(m.message_id, m.task_id, m.sender) THEN
        RETURN NULL;
    END IF;
    v_recipients := postbus._simple_recipients(m);
    r := v_recipients[1];
    IF (cardinality(v_recipients) = 1 AND r.agent = ANY (p_agents) AND p_handles -> r.agent ?| ARRAY[m.type, '*'])
        IS NOT TRUE
    THEN
        RETURN NULL;
    ELSIF NOT pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), r.mailbox) THEN
        RETURN NULL;
    END IF;

    -- A new statement has a new snapshot, taken with the mailbox's lock held.
    SELECT EXISTS (SELECT FROM postbus._unusual)
        OR EXISTS (SELECT FROM postbus._claimable
            WHERE agent = ANY (p_agents) AND priority = 0 AND lane = 0 AND run_at < v_now + interval '2s')
        OR EXISTS (SELECT FROM postbus._deliveries WHERE agent = r.agent AND tenant = r.tenant AND key = r.key AND held)
        OR EXISTS (SELECT FROM postbus._mailbox_queue(r.agent, r.tenant, r.key))
        OR r.mailbox IS NOT NULL AND EXISTS (SELECT FROM postbus._missed_mail(r.agent))
    INTO v_is_barred;
    IF m.task_id IS NOT NULL AND NOT v_is_barred THEN
        SELECT postbus._bars_claims(t, v_now) INTO v_is_barred FROM postbus._tasks t WHERE task_id = m.task_id;
    END IF;
    IF r.tenant <> '' AND NOT v_is_barred THEN
        v_is_barred := EXISTS (SELECT FROM postbus._barred_tenants WHERE tenant = r.tenant);
    END IF;
    IF v_is_barred THEN
        RETURN NULL;
    END IF;
    v_ids := postbus._relay_one(m, v_recipients, false, p_worker, p_token);
    SELECT claim.* INTO c FROM postbus._deliveries d LEFT JOIN postbus._states s
        ON r.mailbox IS NOT NULL AND s.agent = r.agent AND s.tenant = r.tenant AND s.key = r.key,
        postbus._as_claimed(d, m.topic, m.key, m.sender, m.depth, m.trace, m.payload,
            m.settings::json -> 'untyped' IS NOT NULL, postbus._unchecked(m.settings, m.sender, m.recipient),
            s.ordinal, s.state) claim
    WHERE d.id = v_ids[1];
    RETURN c;
END $$;

CREATE OR REPLACE FUNCTION postbus._lock_due(
    p_handles jsonb, p_want integer, p_agents text[], p_since timestamptz[], p_after bigint[], p_now timestamptz
) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM postbus._unusual ORDER BY priority LIMIT 1;
    IF FOUND THEN
        RETURN NULL;
    END IF;
    RETURN array(
        SELECT CASE WHEN mailbox IS NULL OR pg_try_advisory_xact_lock(hashtext('postbus.mailbox'), mailbox) THEN id END
        FROM unnest(p_agents) WITH ORDINALITY a (name, place), LATERAL (
            SELECT id, mailbox FROM postbus._claimable
            WHERE agent = a.name AND priority = 0 AND lane = 0 AND run_at <= p_now
                AND (run_at, id) > (coalesce(p_since[place], '-infinity'), coalesce(p_after[place], 0))
                AND (p_handles -> a.name ? type OR p_handles -> a.name ? '*')
            ORDER BY run_at, id LIMIT p_want FOR UPDATE SKIP LOCKED) due
        LIMIT p_want);
END $$;

CREATE OR REPLACE FUNCTION postbus._may_start(d postbus._deliveries, p_now timestamptz) RETURNS SETOF boolean
LANGUAGE sql STABLE AS $$
    SELECT true
    WHERE (d.task_id IS NULL OR NOT EXISTS (
            SELECT FROM postbus._tasks t WHERE t.task_id = d.task_id AND postbus._bars_claims(t, p_now) OFFSET 0))
        AND (d.mailbox IS NULL OR d.held OR NOT EXISTS (
            SELECT FROM postbus._deliveries h
            WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND h.held OFFSET 0
        ) AND (
            -- The first look is made once for a whole statement.
            (SELECT true FROM postbus._unrouted WHERE NOT checked ORDER BY routing_version LIMIT 1) IS NULL
            OR NOT EXISTS (SELECT FROM postbus._missed_mail(d.agent))
        ) AND (
            SELECT other.place > d.place AND postbus._is_head(d.id, d.agent, d.tenant, d.key, p_now)
            FROM postbus._deliveries other
            WHERE other.agent = d.agent AND other.tenant = d.tenant AND other.key = d.key AND other.id <> d.id
                AND other.mailbox IS NOT NULL AND NOT other.held AND other.state IN ('ready', 'parked')
            ORDER BY other.due_at NULLS FIRST, other.place LIMIT 1
        ) IS NOT FALSE)
$$;

CREATE OR REPLACE FUNCTION postbus._has_timer(p_agents text[], p_now timestamptz) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM FROM postbus._claimable
    WHERE agent = ANY (p_agents) AND priority = 0 AND lane = 0 AND run_at > p_now AND run_at < p_now + interval '2s'
    ORDER BY agent, priority, lane, run_at LIMIT 1;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION postbus._end_unfinished(
    d postbus._deliveries, p_kind text, p_delay float8, p_error text, p_traceback text
) RETURNS bigint[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_run_at timestamptz := v_now + make_interval(secs => coalesce(p_delay, 0));
BEGIN
    IF p_kind = 'stop' THEN
        -- A task that has failed refuses an undo without being halted. A replay may have reopened one since.
        SELECT coalesce(halt, nullif(outcome, 'completed')) INTO p_error FROM postbus._tasks WHERE task_id = d.task_id;
        p_kind := CASE WHEN p_error IS NULL THEN 'release' ELSE 'drop' END;
        d.stopping := false;
    END IF;
    IF p_kind = 'drop' THEN
        UPDATE postbus._deliveries SET worker = NULL WHERE id = d.id;   -- so that the worker is asked for no recheck
        PERFORM postbus._withdraw_deliveries(ARRAY[d.id], p_error);
        RETURN NULL;
    END IF;
    IF p_kind = 'crash' AND d.crashes >= 4 THEN
        p_error := format('%s. That is five crashes in a row: the handler may be killing its process or '
            'running out of memory.', p_error);
    END IF;
    IF p_kind IN ('retry', 'dead', 'crash') THEN
        INSERT INTO postbus._failures (
            delivery_id, started_at, failed_at, attempt, crashed, message_id, task_id, agent, key, worker,
            error, traceback)
        VALUES (d.id, d.started_at, v_now, d.attempts + 1, p_kind = 'crash', d.message_id, d.task_id, d.agent,
            d.key, d.worker, p_error, p_traceback);
    END IF;
    IF p_kind = 'crash' THEN
        d.crashes := d.crashes + 1;
    ELSIF p_kind <> 'release' THEN
        d.crashes := 0;
        d.attempts := d.attempts + (p_kind <> 'wait')::integer;
    END IF;
    IF p_kind = 'dead' OR d.crashes >= 5 THEN
        RETURN postbus._make_dead_letter(d, p_error);
    ELSIF p_kind = 'wait' AND NOT d.stopping THEN
        -- A wake-up takes this row's lock too. If it came first, this look sees what caused it.
        SELECT coalesce(min(CASE WHEN postbus._came_due(s, v_now) IS NULL THEN s.wake_at ELSE v_now END), 'infinity')
        INTO v_run_at FROM postbus._steps s WHERE delivery_id = d.id AND status || '' = 'waiting';
    END IF;
    UPDATE postbus._deliveries SET state = CASE p_kind WHEN 'wait' THEN 'waiting' ELSE 'ready' END,
        run_at = v_run_at, worker = NULL, token = NULL, attempts = d.attempts, crashes = d.crashes, stopping = d.stopping,
        resumes = p_kind <> 'retry' AND EXISTS (
            SELECT FROM postbus._agents WHERE name = d.agent
                AND (rate_count IS NOT NULL OR tenant_rate_count IS NOT NULL AND d.tenant <> ''))
    WHERE id = d.id;
    RETURN CASE WHEN isfinite(v_run_at) THEN ARRAY[d.id] END;
END $$;

CREATE OR REPLACE FUNCTION postbus._commit_unfinished(
    u postbus._unfinished, OUT accepted boolean, OUT fresh bigint[], OUT paused text[]
) LANGUAGE plpgsql AS $$
DECLARE
    d postbus._deliveries;
BEGIN
    SELECT * INTO d FROM postbus._deliveries WHERE id = u.id AND token = u.token FOR UPDATE;
    accepted := FOUND;
    IF accepted THEN
        IF u.in_clean_up AND NOT d.stopping THEN
            UPDATE postbus._deliveries SET stopping = true WHERE id = d.id RETURNING * INTO d;
        ELSIF d.stopping AND u.in_clean_up IS NOT TRUE AND u.kind IN ('retry', 'dead') THEN
            u.kind := 'stop';               -- it failed before it heard of the halt, and has cleaned up after that
        END IF;
        d.has_clean_up := u.has_clean_up IS TRUE;
        fresh := postbus._end_unfinished(d, u.kind, u.delay, u.error, u.traceback);
        IF u.charges IS NOT NULL THEN
            paused := postbus._charge(NULL, NULL, postbus._store_charges(
                ARRAY[(d.tenant, d.task_id, d.agent, d.key, d.started_at, u.charges)::postbus._bill]));
        END IF;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._make_dead_letter(d postbus._deliveries, p_error text) RETURNS bigint[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    m record;
    v_fresh bigint[];
BEGIN
    UPDATE postbus._deliveries SET state = 'dead', worker = NULL, token = NULL, attempts = d.attempts, resumes = false,
        has_clean_up = d.has_clean_up OR d.crashes >= 5,
        held = held AND NOT stopping AND (SELECT holds_on_dead_letter FROM postbus._agents WHERE name = d.agent)
    WHERE id = d.id;
    IF d.mailbox IS NOT NULL THEN
        v_fresh := postbus._wake_heads(ARRAY[d.agent], ARRAY[d.tenant], ARRAY[d.key]);
    END IF;
    IF d.wants_reply THEN
        PERFORM postbus._announce_answers(ARRAY[d.message_id]);
    END IF;
    -- A failure to handle a failure is reported no further, or it would never end.
    IF d.type <> 'DeliveryFailed' THEN
        SELECT topic, key, depth INTO m FROM postbus.outbox WHERE message_id = d.message_id;
        v_fresh := v_fresh || postbus._relay_batch(ARRAY[postbus._event('DeliveryFailed', json_build_object(
            'message_id', d.message_id, 'type', d.type, 'topic', coalesce(m.topic, ''), 'agent', d.agent,
            'key', d.key, 'attempts', d.attempts, 'error', p_error
        ), d.task_id, coalesce(m.key, d.key), d.message_id, m.depth + 1, d.after_end OR d.stopping)], false);
    END IF;
    IF d.task_id IS NOT NULL THEN
        INSERT INTO postbus._stall_checks (task_id) VALUES (d.task_id);
    END IF;
    RETURN v_fresh;
END $$;

CREATE OR REPLACE FUNCTION postbus._withdraw_deliveries(p_ids bigint[], p_reason text) RETURNS bigint LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
BEGIN
    PERFORM postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY (p_ids)));
    WITH gone AS (
        DELETE FROM postbus._deliveries WHERE id = ANY (p_ids) RETURNING *
    ), kept AS (
        INSERT INTO postbus._withdrawn (
            delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason, started_at)
        SELECT id, postbus._clock(), attempts, message_id, agent, key, task_id, p_reason, started_at FROM gone
        ON CONFLICT DO NOTHING
    ), checks AS (
        INSERT INTO postbus._stall_checks (task_id) SELECT DISTINCT task_id FROM gone WHERE task_id IS NOT NULL
    )
    SELECT count(*) AS count, array_agg(DISTINCT worker) AS workers,
        array_agg(agent) FILTER (WHERE mailbox IS NOT NULL) AS agents,
        array_agg(tenant) FILTER (WHERE mailbox IS NOT NULL) AS tenants,
        array_agg(key) FILTER (WHERE mailbox IS NOT NULL) AS keys,
        array_agg(message_id) FILTER (WHERE wants_reply) AS requests
    INTO v FROM gone;
    PERFORM postbus._notify_unclaimed(postbus._wake_heads(v.agents, v.tenants, v.keys));
    PERFORM postbus._request_recheck(v.workers);
    IF v.requests IS NOT NULL THEN
        PERFORM postbus._announce_answers(v.requests);
    END IF;
    RETURN v.count;
END $$;

CREATE OR REPLACE FUNCTION postbus._wait_id(s postbus._steps) RETURNS text LANGUAGE sql STABLE
AS $$ SELECT s.delivery_id || '-' || left(encode(sha256(int8send(s.position) || timestamptz_send(s.started_at)), 'hex'), 10) $$;

CREATE OR REPLACE FUNCTION postbus._next_signal(s postbus._steps) RETURNS postbus._signals LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    g postbus._signals;
BEGIN
    SELECT * INTO g FROM postbus._signals WHERE wait_id = postbus._wait_id(s) AND taken_at IS NULL
        AND sent_at <= coalesce(s.wake_at, 'infinity') ORDER BY position LIMIT 1;
    IF NOT FOUND AND s.question IS NULL THEN
        SELECT * INTO g FROM postbus._signals WHERE task_id = s.task_id AND name = s.awaits AND taken_at IS NULL
            AND wait_id IS NULL AND sent_at <= coalesce(s.wake_at, 'infinity') ORDER BY position LIMIT 1;
    END IF;
    RETURN g;
END $$;

CREATE OR REPLACE FUNCTION postbus._take_signal(s postbus._steps, p_id text, p_set_aside text) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
BEGIN
    -- The record gives a prompt only to what was sent while that prompt was shown.
    UPDATE postbus._signals SET taken_at = v_now, set_aside = p_set_aside, details = s.details,
        prompt = CASE WHEN s.question IS NOT NULL THEN s.prompt ELSE prompt END
    WHERE (task_id, name, signal_id) = (s.task_id, s.awaits, p_id) AND taken_at IS NULL;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF s.question IS NOT NULL AND p_set_aside IS NULL THEN
        UPDATE postbus._signals
        SET taken_at = v_now, set_aside = 'Another answer came first.', prompt = s.prompt, details = s.details
        WHERE wait_id = postbus._wait_id(s) AND taken_at IS NULL;
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION postbus._give_back_signal(p_delivery_id bigint, p_name text) RETURNS void LANGUAGE sql AS $$
    UPDATE postbus._signals g SET taken_at = NULL FROM postbus._steps s
    WHERE (s.delivery_id, s.name, s.status) = (p_delivery_id, p_name, 'done')
        AND (g.task_id, g.name, g.signal_id) = (s.task_id, s.awaits, s.result_type);
    UPDATE postbus._steps SET status = 'abandoned', result = NULL, result_type = NULL, actor = NULL,
        finished_at = NULL, seen = NULL
    WHERE (delivery_id, name, status) = (p_delivery_id, p_name, 'done');
$$;

CREATE OR REPLACE FUNCTION postbus._update_question(s postbus._steps, q postbus._question, p_digest text) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
    IF s.schema IS DISTINCT FROM q.schema OR s.prompt IS NULL AND q.prompt IS NOT NULL THEN
        UPDATE postbus._steps SET schema = q.schema, prompt = coalesce(prompt, q.prompt),
            digest = coalesce(digest, p_digest)
        WHERE delivery_id = s.delivery_id AND name = s.name;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._is_over(t postbus._tasks, p_after_end boolean, p_now timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN t.outcome IS NULL THEN (t.deadline <= p_now) IS TRUE
        ELSE t.halts_all OR NOT p_after_end END
$$;

CREATE OR REPLACE FUNCTION postbus._question_for(p_task_id text, p_name text, p_id text, OUT wait_id text, OUT ending text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v record;
BEGIN
    ending := 'sent';
    IF NOT EXISTS (SELECT FROM postbus._steps WHERE task_id = p_task_id AND awaits = p_name AND question IS NOT NULL)
        OR EXISTS (SELECT FROM postbus._signals WHERE (task_id, name, signal_id) = (p_task_id, p_name, p_id))
    THEN
        RETURN;
    END IF;
    PERFORM FROM postbus._steps WHERE task_id = p_task_id AND awaits = p_name AND question IS NOT NULL
        AND status = 'waiting' ORDER BY position FOR NO KEY UPDATE;
    SELECT count(*), min(postbus._wait_id(s)) AS id, bool_and(s.question IS NULL) AS queues,
        bool_or((postbus._next_signal(s)).wait_id IS NOT NULL) AS has_answer,
        bool_or(s.question = 'approval' AND postbus._is_over(t, d.after_end, v_now)) AS is_over
    INTO v FROM postbus._steps s JOIN postbus._deliveries d ON d.id = s.delivery_id, postbus._tasks t
    WHERE s.awaits = p_name AND coalesce(s.task_id, '') = p_task_id AND s.status = 'waiting'
        AND coalesce(s.wake_at, 'infinity') > v_now AND t.task_id = p_task_id;
    IF v.queues IS NOT TRUE THEN
        wait_id := v.id;
        ending := CASE WHEN v.count = 0 THEN 'closed' WHEN v.count > 1 THEN 'several' WHEN v.is_over THEN 'task ended'
            WHEN v.has_answer THEN 'second' ELSE 'sent' END;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._lock_wait(p_delivery_id bigint, p_name text, p_wait_id text) RETURNS boolean LANGUAGE sql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT true FROM postbus._steps s
    WHERE delivery_id = p_delivery_id AND name = p_name AND postbus._wait_id(s) = p_wait_id FOR NO KEY UPDATE
$$;

CREATE OR REPLACE FUNCTION postbus._store_signal(
    p_task_id text, p_name text, p_value text, p_id text, p_actor text, p_wait_id text, p_prompt text, p_details text,
    p_now timestamptz, p_unset text DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._signals (sent_at, task_id, name, signal_id, value, actor, wait_id, prompt, details, unset)
    VALUES (p_now, p_task_id, p_name, p_id, p_value, p_actor, p_wait_id, p_prompt, p_details, p_unset)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO postbus._wakeups (task_id, awaits) VALUES (p_task_id, p_name);
    PERFORM pg_notify('postbus_answers', '');
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION postbus._send_signal(
    p_task_id text, p_name text, p_value text, p_id text, p_actor text, p_unset text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    q record;
BEGIN
    IF NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = p_task_id) THEN
        RETURN 'no task';
    END IF;
    q := postbus._question_for(p_task_id, p_name, p_id);
    IF q.ending NOT IN ('sent', 'second') THEN
        RETURN q.ending;
    ELSIF postbus._store_signal(p_task_id, p_name, p_value, p_id, p_actor, q.wait_id, NULL, NULL, v_now, p_unset) THEN
        RETURN q.ending;
    ELSIF p_unset IS NOT NULL AND postbus._signal_conflicts(p_task_id, p_name, p_id, p_value, p_unset) THEN
        RETURN 'conflict';
    END IF;
    RETURN q.ending;
END $$;

CREATE OR REPLACE FUNCTION postbus._answer(p_message_id text)
RETURNS TABLE (status text, result text, result_type text, error text, ended_at timestamptz) LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN reply_dropped IS NULL THEN 'done' ELSE 'failed' END, reply, reply_type,
        'The reply of ' || agent || ' was ' || reply_dropped, handled_at
    FROM postbus.inbox WHERE message_id = p_message_id
    UNION ALL
    SELECT 'failed', NULL, NULL, format('%s failed: %s', agent, f.error), coalesce(f.failed_at, d.queued_at)
    FROM postbus._deliveries d LEFT JOIN LATERAL (
        SELECT error, failed_at FROM postbus._failures WHERE delivery_id = d.id ORDER BY id DESC LIMIT 1) f ON true
    WHERE message_id = p_message_id AND state = 'dead'
    UNION ALL
    SELECT 'failed', NULL, NULL, format('The request to %s was withdrawn: %s', agent, reason), withdrawn_at
    FROM postbus._withdrawn WHERE message_id = p_message_id
    LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._wait_cycle(p_asker bigint, p_request text) RETURNS text LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (
        WITH RECURSIVE chain (request, seen, path) AS (
            SELECT p_request COLLATE "C", '{}'::bigint[], ''::text COLLATE "C"
            UNION ALL
            SELECT s.awaits, c.seen || b.id, c.path || ' -> ' || b.agent || '/' || b.key
            FROM chain c CROSS JOIN LATERAL (
                SELECT r.agent, r.key, coalesce(
                    (SELECT h.id FROM postbus._deliveries h
                     WHERE h.agent = r.agent AND h.tenant = r.tenant AND h.key = r.key AND h.held),
                    r.id) AS id
                FROM postbus._deliveries r WHERE r.message_id = c.request AND r.wants_reply AND r.state <> 'dead'
                LIMIT 1
            ) b LEFT JOIN LATERAL (
                SELECT awaits FROM postbus._steps
                WHERE delivery_id = b.id AND b.id <> p_asker AND kind = 'ask' AND status || '' = 'waiting'
                    AND coalesce(wake_at, 'infinity') > statement_timestamp() + postbus._skipped() OFFSET 0
            ) s ON true
            WHERE b.id <> ALL (c.seen)
        )
        SELECT (SELECT agent || '/' || key FROM postbus._deliveries WHERE id = p_asker) || path
        FROM chain WHERE p_asker = ANY (seen) OR (
            SELECT true FROM postbus._awaited a WHERE a.task_id = (SELECT task_id FROM postbus._deliveries WHERE id = p_asker)
                AND a.delivery_id + 0 = seen[cardinality(seen)]
                AND (SELECT status FROM postbus._steps WHERE delivery_id = a.delivery_id AND name = a.name) = 'waiting'
            LIMIT 1)
        LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION postbus._came_due(s postbus._steps, p_now timestamptz) RETURNS timestamptz LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN least(CASE WHEN s.wake_at <= p_now THEN CASE WHEN postbus._time_is_up(s, p_now) THEN s.wake_at END END, CASE s.kind
        WHEN 'join' THEN (SELECT met_at FROM postbus._joins WHERE delivery_id = s.delivery_id AND name = s.name)
        WHEN 'signal' THEN (postbus._next_signal(s)).sent_at
        WHEN 'ask' THEN coalesce((SELECT ended_at FROM postbus._answer(s.awaits)),
            CASE WHEN postbus._wait_cycle(s.delivery_id, s.awaits) IS NOT NULL THEN p_now END)
        END);
END $$;

CREATE OR REPLACE FUNCTION postbus._resolve_wait(s postbus._steps, p_seen integer, p_checked text) RETURNS postbus._steps
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v record;
    v_signal postbus._signals;
    v_cycle text;
BEGIN
    IF s.kind = 'signal' THEN
        LOOP
            v_signal := postbus._next_signal(s);
            EXIT WHEN v_signal.signal_id IS NULL;
            IF v_signal.signal_id <> p_checked THEN
                RETURN s;
            ELSIF postbus._take_signal(s, v_signal.signal_id, NULL) THEN
                s.status := 'done';
                s.result := v_signal.value;
                s.result_type := v_signal.signal_id;
                s.actor := v_signal.actor;
                EXIT;
            END IF;
        END LOOP;
    ELSIF s.kind = 'ask' THEN
        SELECT * INTO v FROM postbus._answer(s.awaits);
        IF v.ended_at <= coalesce(s.wake_at, 'infinity') THEN
            s.status := v.status;
            s.result := v.result;
            s.result_type := v.result_type;
            s.error := v.error;
        ELSIF NOT FOUND THEN
            v_cycle := postbus._wait_cycle(s.delivery_id, s.awaits);
            IF v_cycle IS NOT NULL THEN
                s.status := 'failed';
                s.error := format('Wait cycle: %s. Each holds its mailbox while it waits for the next. '
                    'Use send for one of these calls, or give the callee another key.', v_cycle);
                PERFORM postbus._withdraw_deliveries(array(
                    SELECT id FROM postbus._deliveries WHERE message_id = s.awaits AND wants_reply), s.error);
            END IF;
        END IF;
    END IF;
    IF s.kind = 'join' THEN
        s := postbus._resolve_join(s, postbus._time_is_up(s, v_now));
    ELSIF s.status = 'waiting' AND s.wake_at <= v_now THEN
        IF postbus._time_is_up(s, v_now) THEN
            s.status := CASE s.kind WHEN 'sleep' THEN 'done' ELSE 'timed_out' END;
        END IF;
    END IF;
    IF s.status <> 'waiting' THEN
        UPDATE postbus._steps SET status = s.status, result = s.result, result_type = s.result_type,
            error = s.error, actor = s.actor, finished_at = v_now, seen = p_seen
        WHERE delivery_id = s.delivery_id AND name = s.name;
    END IF;
    RETURN s;
END $$;

CREATE OR REPLACE FUNCTION postbus._store_steps(
    p_steps postbus._step_write[],
    OUT refused bigint[], OUT waits postbus._step_state[], OUT fresh bigint[], OUT paused text[], OUT halted bigint[]
) LANGUAGE plpgsql SET enable_nestloop = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_ids bigint[];
    v_tokens bigint[];
    v_locking bigint[];
    v_has_records boolean;
    v_has_waits boolean;
    v_has_undos boolean;
    v record;
    w record;
    s postbus._steps;
BEGIN
    SELECT array_agg(DISTINCT delivery_id), array_agg(DISTINCT token), bool_or(status = 'recorded'),
        array_agg(delivery_id) FILTER (WHERE kind <> 'step'), bool_or(status IN ('waiting', 'abandoned')),
        bool_or(kind = 'undo')
    INTO v_ids, v_tokens, v_has_records, v_locking, v_has_waits, v_has_undos FROM unnest(p_steps);
    -- Steps that publish or wait lock their delivery, so that they cannot follow its withdrawal.
    IF v_locking IS NOT NULL THEN
        PERFORM FROM postbus._deliveries WHERE id = ANY (v_locking) FOR KEY SHARE;
    END IF;
    IF v_has_records THEN
        p_steps := postbus._record_messages(p_steps, v_now);
    END IF;
    -- A run learns here of a halt or a spent budget, before its next step can begin.
    SELECT array_agg(token) FILTER (WHERE bar = 'halted'), array_agg(task_id) FILTER (WHERE bar = 'paused')
    INTO halted, paused FROM (
        SELECT token, task_id, (
            SELECT CASE WHEN postbus._is_halted(t, d.after_end) THEN 'halted' WHEN postbus._is_paused(t) THEN 'paused' END
            FROM postbus._tasks t WHERE t.task_id = d.task_id) AS bar
        FROM postbus._deliveries d WHERE id = ANY (v_ids) AND token = ANY (v_tokens) AND task_id || '' IS NOT NULL
        OFFSET 0) runs;
    IF v_has_undos THEN
        halted := halted || postbus._store_undos(p_steps);
    END IF;
    IF v_has_undos OR halted IS NOT NULL THEN
        p_steps := array(SELECT p FROM unnest(p_steps) p WHERE kind <> 'undo'
            AND (token = ANY (halted) AND (messages IS NOT NULL OR status = 'waiting' AND kind <> 'sleep')) IS NOT TRUE);
    END IF;

    WITH held AS (
        SELECT id, token, message_id, task_id, agent, tenant, key, crashes, started_at FROM postbus._deliveries
        WHERE id = ANY (v_ids) AND token = ANY (v_tokens)
    ), writes AS (
        -- Of two writes to one step, such as a wait and its abandonment, the later counts.
        SELECT DISTINCT ON (p.delivery_id, p.name) p.*, h.message_id, h.task_id, h.agent, h.tenant, h.key, h.crashes,
            h.started_at AS run_started_at
        FROM unnest(p_steps) WITH ORDINALITY p JOIN held h USING (token)
        ORDER BY p.delivery_id, p.name, p.ordinality DESC
    ), stored AS (
        INSERT INTO postbus._steps AS old (
            delivery_id, name, kind, status, result, message_id, task_id, agent, key, awaits,
            version, follows, fork, within, subject, digest, site, raised, error, prompt, details, schema, question,
            seen, once, started_at, finished_at, wake_at, run_started_at)
        SELECT delivery_id, name, kind, status, result, message_id, task_id, agent, key, awaits,
            version, follows, fork, within, subject, digest, site, raised, error, (question).*,
            CASE WHEN status <> 'waiting' THEN seen END, status = 'started',
            v_now - make_interval(secs => coalesce(elapsed, 0)), CASE WHEN status IN ('done', 'failed') THEN v_now END,
            v_now + make_interval(secs => timeout), run_started_at
        FROM writes ORDER BY ordinality
        -- A final status stays. What the handler met in place of the outcome may still be added.
        ON CONFLICT (delivery_id, name) DO UPDATE SET seen = excluded.seen, raised = excluded.raised,
            (status, result, error, finished_at) = (
                SELECT excluded.status, excluded.result, excluded.error, excluded.finished_at
                WHERE old.status IN ('started', 'waiting', 'abandoned')
                UNION ALL SELECT old.status, old.result, old.error, old.finished_at LIMIT 1)
            WHERE old.status IN ('started', 'waiting', 'abandoned') AND old.status <> excluded.status
                OR excluded.raised IS NOT NULL
        RETURNING delivery_id, name, awaits
    ), changed AS (
        -- An ask that is taken up again keeps its first request, and sends no other.
        SELECT writes.*, CASE WHEN stored.awaits IS NOT DISTINCT FROM writes.awaits THEN messages END AS outgoing
        FROM writes JOIN stored USING (delivery_id, name)
        WHERE messages IS NOT NULL OR charges IS NOT NULL OR crashes > 0
    )
    SELECT array(SELECT unnest(v_tokens) EXCEPT SELECT token FROM held) AS refused,
        array(SELECT unnest(outgoing) FROM (SELECT outgoing FROM changed ORDER BY ordinality) o) AS messages,
        array_agg(delivery_id) FILTER (WHERE crashes > 0 AND status <> 'started') AS recovered,
        array_agg(task_id) AS task_ids, array_agg(cardinality(outgoing)) AS counts,
        postbus._store_charges(array_agg(ROW(tenant, task_id, agent, key, run_started_at, charges)::postbus._bill)
            FILTER (WHERE charges IS NOT NULL)) AS spent
    INTO v FROM changed;
    refused := v.refused;

    IF v.recovered IS NOT NULL THEN
        UPDATE postbus._deliveries SET crashes = 0 WHERE id = ANY (v.recovered);
    END IF;
    IF cardinality(v.messages) > 0 THEN
        fresh := postbus._relay_batch(v.messages, false);
    END IF;
    IF v.task_ids IS NOT NULL THEN
        paused := paused || postbus._charge(v.task_ids, v.counts, v.spent);
    END IF;
    IF NOT v_has_waits THEN
        RETURN;
    END IF;
    FOR w IN SELECT delivery_id, token, name, status, seen, digest, error, question, signal_id, members
        FROM unnest(p_steps)
        WHERE (status = 'waiting' OR status = 'abandoned' AND kind = 'signal') AND token <> ALL (refused)
    LOOP
        IF w.status = 'abandoned' THEN
            PERFORM postbus._give_back_signal(w.delivery_id, w.name);
            CONTINUE;
        END IF;
        SELECT * INTO s FROM postbus._steps WHERE delivery_id = w.delivery_id AND name = w.name;
        IF s.status = 'waiting' AND s.kind = 'signal' THEN
            PERFORM postbus._update_question(s, w.question, w.digest);
            IF w.error IS NOT NULL THEN
                PERFORM postbus._take_signal(s, w.signal_id, w.error);
            END IF;
        END IF;
        IF s.status = 'waiting' AND w.members IS NOT NULL THEN
            PERFORM postbus._open_join(s, w.members);
        END IF;
        IF s.status = 'waiting' AND w.seen IS NOT NULL THEN
            s := postbus._resolve_wait(s, w.seen, w.signal_id);
        END IF;
        IF s.status = 'waiting' AND w.signal_id IS NOT NULL THEN
            SELECT value, signal_id INTO s.result, s.result_type FROM postbus._next_signal(s);
        END IF;
        waits := waits || ROW(w.token, s.name, s.status, s.result, s.result_type, s.error, s.awaits,
            extract(epoch FROM s.wake_at - postbus._clock()),
            CASE WHEN s.status = 'waiting' AND w.seen IS NULL THEN postbus._came_due(s, v_now) END, s.actor
        )::postbus._step_state;
    END LOOP;
END $$;

CREATE OR REPLACE VIEW postbus._entries AS
SELECT delivery_id, name, kind, subject, digest, site, once, status, result, result_type, error, raised, seen, version,
    follows, fork, within, excused, message_id, position, finished_at, actor,
    left(prompt, 601) || coalesce(' ' || left(details, 601), '') AS shown,
    CASE WHEN version IS NULL AND kind = 'ask' THEN (
        SELECT json_build_array(m.key, m.payload)::text FROM postbus.outbox m WHERE m.message_id = s.awaits) END AS request
FROM postbus._steps s;

CREATE OR REPLACE FUNCTION postbus._propose_outcome(p_task_id text, p_outcome text, p_result text) RETURNS void LANGUAGE sql AS $$
    UPDATE postbus._tasks SET idle_outcome = p_outcome, idle_result = p_result
    WHERE task_id = p_task_id AND (idle_outcome, idle_result) IS DISTINCT FROM (p_outcome, p_result)
$$;

CREATE OR REPLACE FUNCTION postbus._end_idle_task(p_task_id text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM postbus._set_outcome(task_id, idle_outcome,
        CASE idle_outcome WHEN 'completed' THEN coalesce(idle_result, 'null') END,
        CASE idle_outcome WHEN 'failed' THEN idle_result END)
    FROM postbus._tasks WHERE task_id = p_task_id AND idle_outcome IS NOT NULL
        AND (NOT EXISTS (SELECT FROM postbus._unrouted WHERE message_id = 'postbus.start:' || p_task_id)
            OR EXISTS (SELECT FROM postbus.inbox WHERE task_id = p_task_id));
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION postbus._wake_idle_waiters(p_task_ids text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_ids bigint[];
BEGIN
    WITH woken AS (
        UPDATE postbus._deliveries SET due_at = v_now, run_at = v_now WHERE run_at > v_now AND id = ANY (array(
            SELECT (SELECT i.id FROM postbus._deliveries i
                WHERE task_id = t.task AND type = 'postbus.Idle' AND runs = 0 AND run_at > v_now ORDER BY run_at LIMIT 1)
            FROM (SELECT DISTINCT unnest(p_task_ids)) t (task)
            WHERE (SELECT true FROM postbus._deliveries d WHERE task_id = t.task AND state || '' <> 'dead'
                AND NOT (type ^@ 'postbus.' AND runs = 0 AND run_at > v_now)
                AND (SELECT state = 'dead' AND h.task_id = d.task_id FROM postbus._deliveries h
                    WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND h.held) IS NOT TRUE
                LIMIT 1) IS NULL))
        RETURNING id
    )
    SELECT array_agg(id) INTO v_ids FROM woken;
    IF v_ids IS NOT NULL THEN
        PERFORM postbus._notify_unclaimed(v_ids);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._record_messages(p_steps postbus._step_write[], p_now timestamptz)
RETURNS postbus._step_write[] LANGUAGE plpgsql SET enable_nestloop = on AS $$
DECLARE
    w postbus._step_write;
    v_plain postbus._step_write[];
BEGIN
    FOREACH w IN ARRAY p_steps LOOP
        IF w.status = 'recorded' THEN
            WITH d AS (
                SELECT * FROM postbus._deliveries WHERE id = w.delivery_id AND token = w.token
                    AND NOT EXISTS (SELECT FROM postbus._steps WHERE delivery_id = w.delivery_id AND name = w.name)
            ), published AS (
                -- A request is recorded by the step that answers it, so it dates from that step's start.
                INSERT INTO postbus.outbox (
                    published_at, depth, priority, wants_reply, after_end, message_id, task_id, topic, key, type,
                    sender, sender_key, recipient, caused_by, payload, tenant)
                SELECT p_now - make_interval(secs => CASE WHEN m.wants_reply THEN w.elapsed ELSE 0 END), 0, 0,
                    m.wants_reply IS TRUE, false, m.message_id, d.task_id, m.topic, m.key, m.type,
                    m.sender, d.key, m.recipient, m.caused_by, m.payload, d.tenant
                FROM d, unnest(w.messages) WITH ORDINALITY m ORDER BY m.ordinality
                ON CONFLICT DO NOTHING
            )
            -- The id is negative so that the delivery's steps and failures do not show under these rows.
            INSERT INTO postbus.inbox (
                delivery_id, started_at, handled_at, attempts, message_id, agent, key, task_id, worker, tenant)
            SELECT -d.id, p_now - make_interval(secs => h.elapsed), p_now, 1, h.message_id, h.agent,
                d.key, d.task_id, d.worker, d.tenant
            FROM d, json_to_recordset(w.awaits::json) h (message_id text, agent text, elapsed float8)
            ON CONFLICT DO NOTHING;
            w.status := 'done';
            w.messages := NULL;
            w.awaits := NULL;
        END IF;
        v_plain := v_plain || w;
    END LOOP;
    RETURN v_plain;
END $$;

CREATE OR REPLACE FUNCTION postbus._replace_states(p_agent text, p_tenant text, p_keys text[], p_states text[], p_ordinal bigint)
RETURNS void LANGUAGE sql AS $$
    SELECT postbus._hold_off_erase(p_tenant);
    SELECT postbus._lock_mailboxes(array(SELECT postbus._mailbox(p_agent, p_tenant, key) FROM unnest(p_keys) key));
    UPDATE postbus._deliveries SET stale = true WHERE agent = p_agent AND tenant = p_tenant AND key = ANY (p_keys) AND held;
    INSERT INTO postbus._states AS old (updated_at, ordinal, imported, imported_at, agent, tenant, key, state)
    SELECT postbus._clock(), coalesce(p_ordinal, 0), p_ordinal IS NULL,
        CASE WHEN p_ordinal IS NULL THEN postbus._clock() END, p_agent, p_tenant, * FROM unnest(p_keys, p_states)
    ON CONFLICT (agent, tenant, key) DO UPDATE SET state = excluded.state, updated_at = excluded.updated_at,
        ordinal = coalesce(p_ordinal, old.ordinal), imported = excluded.imported, imported_at = excluded.imported_at;
$$;

CREATE OR REPLACE VIEW postbus._stopped_deliveries AS
SELECT w.agent, m.tenant, w.key, w.task_id, w.message_id, w.withdrawn_at, m.type, m.topic, m.position,
    coalesce(m.due_at, m.published_at) AS due_at, (SELECT types FROM postbus._agents WHERE name = w.agent) AS agent_types
FROM postbus._withdrawn w, LATERAL (SELECT * FROM postbus.outbox WHERE message_id = w.message_id OFFSET 0) m
WHERE w.reason IN ('cancelled', 'timed_out', 'failed') AND (m.due_at > w.withdrawn_at) IS NOT TRUE
    AND (SELECT true FROM postbus.outbox WHERE task_id = w.task_id AND type = 'DeliveryFailed'
        AND caused_by = w.message_id AND published_at >= w.started_at LIMIT 1) IS NULL;

CREATE OR REPLACE FUNCTION postbus._versioned_step(p_delivery_id bigint, p_name text) RETURNS SETOF boolean LANGUAGE sql STABLE
AS $$ SELECT true FROM postbus._steps WHERE delivery_id = p_delivery_id AND name = p_name AND version IS NOT NULL $$;

CREATE OR REPLACE FUNCTION postbus._request_recheck(p_workers text[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    UPDATE postbus._workers SET rechecks = rechecks + 1 WHERE name = ANY (p_workers);
END $$;

CREATE OR REPLACE FUNCTION postbus._reconnect_worker(p_worker text, p_epoch integer, p_known bigint[]) RETURNS boolean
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

CREATE OR REPLACE FUNCTION postbus._remove_worker(p_worker text, p_beats bigint) RETURNS integer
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

CREATE OR REPLACE FUNCTION postbus._note_versions() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._versions
    SELECT key, sha256(convert_to(value::text, 'UTF8')), postbus._clock(), value FROM jsonb_each(NEW.declares)
    ORDER BY key ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE UNLOGGED TABLE postbus._lease_turns (
    agent text COLLATE "C",
    types integer,                          -- a hash
    turns jsonb NOT NULL,
    PRIMARY KEY (agent, types)
) WITH (fillfactor = 30, vacuum_truncate = false);

CREATE OR REPLACE FUNCTION postbus._record_http_worker(p_worker text, p_host text, p_handles jsonb) RETURNS void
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

CREATE OR REPLACE FUNCTION postbus._lease(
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

CREATE OR REPLACE FUNCTION postbus._renew_lease(p_id bigint, p_token bigint, p_seconds float8) RETURNS timestamptz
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

CREATE OR REPLACE FUNCTION postbus._close_lease(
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

CREATE OR REPLACE FUNCTION postbus._expire_leases() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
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

CREATE OR REPLACE FUNCTION postbus._guarded_root(p_message_id text, p_task_id text) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p_task_id IS NULL THEN '' ELSE (
        SELECT coalesce(t.ancestors[1], CASE p_message_id WHEN 'postbus.start:' || t.task_id THEN '' ELSE t.task_id END)
        FROM postbus._tasks t WHERE t.task_id = p_task_id AND (
            SELECT true FROM postbus._tasks l
            WHERE l.task_id = ANY (t.ancestors || t.task_id)
                AND (l.max_messages IS NOT NULL OR l.may_loop) LIMIT 1) IS NULL
    ) END OFFSET 0
$$;

CREATE OR REPLACE FUNCTION postbus._unsampled() RETURNS TABLE (after bigint, newest bigint) LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT * FROM (
        SELECT coalesce((SELECT position FROM postbus._loop_cursor WHERE is_only_row), 0) AS after,
            (SELECT last_value FROM postbus.outbox_position_seq) AS newest OFFSET 0) span
    WHERE span.newest >= span.after + 250;
END $$;

CREATE OR REPLACE FUNCTION postbus._sample_messages() RETURNS SETOF postbus._loop_samples LANGUAGE plpgsql SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    span record;
    v_full postbus._loop_samples[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('postbus.loops'), 0) THEN
        RETURN;
    END IF;
    SELECT * INTO span FROM postbus._unsampled();
    IF NOT FOUND THEN
        RETURN;
    END IF;
    INSERT INTO postbus._loop_cursor (position) VALUES (span.newest)
    ON CONFLICT (is_only_row) DO UPDATE SET position = excluded.position;
    DELETE FROM postbus._loop_samples WHERE newest < span.newest - 200000;
    -- A loop that branches piles deliveries up, so a bus with few has none.
    IF NOT EXISTS (SELECT FROM (SELECT id FROM postbus._deliveries ORDER BY id DESC OFFSET 300 LIMIT 1) pile) THEN
        RETURN;
    END IF;
    WITH picked AS MATERIALIZED (
        -- At random within each eight, or agents that take turns could be sampled unevenly.
        SELECT first + floor(random() * 8)::bigint AS position
        FROM generate_series(greatest(span.after, span.newest - 20000) + 1, span.newest, 8) first
    ), added AS (
        INSERT INTO postbus._loop_samples AS old (root_id, newest, positions)
        SELECT root_id, span.newest, array_agg(p.position ORDER BY p.position)
        FROM picked p, LATERAL (
            SELECT message_id, task_id FROM postbus.outbox o
            WHERE o.position = p.position AND caused_by IS NOT NULL OFFSET 0
        ) m, postbus._guarded_root(m.message_id, m.task_id) root_id
        WHERE root_id IS NOT NULL GROUP BY root_id
        ON CONFLICT (root_id) DO UPDATE SET newest = excluded.newest, positions = old.positions || excluded.positions
        RETURNING *
    )
    SELECT array_agg((root_id, newest, positions[cardinality(positions) - 499:], wanted)::postbus._loop_samples)
    INTO v_full FROM added WHERE cardinality(positions) >= wanted;
    UPDATE postbus._loop_samples SET wanted = 250, positions = array(
        SELECT p FROM (SELECT p FROM unnest(positions) p ORDER BY random() LIMIT 62) kept ORDER BY p)
    WHERE root_id = ANY (array(SELECT root_id FROM unnest(v_full)));
    RETURN QUERY SELECT * FROM unnest(v_full);
END $$;

CREATE OR REPLACE FUNCTION postbus._ancestry(p_positions bigint[], p_most integer)
RETURNS TABLE (place bigint, id text, cause text, message_type text, agent text) LANGUAGE plpgsql STABLE
SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY WITH RECURSIVE up AS (
        SELECT position, message_id, caused_by, type, sender FROM postbus.outbox WHERE position = ANY (p_positions)
        UNION
        SELECT m.* FROM up, LATERAL (
            SELECT position, message_id, caused_by, type, sender FROM postbus.outbox
            WHERE message_id = up.caused_by OFFSET 0) m
    )
    SELECT * FROM up LIMIT p_most;
END $$;

CREATE OR REPLACE FUNCTION postbus._has_piled_up(p_root_id text, p_types text[], p_count integer) RETURNS boolean
LANGUAGE plpgsql STABLE SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT message_id, task_id, type, state, after_end FROM postbus._deliveries ORDER BY id DESC LIMIT 200000) d
        WHERE CASE WHEN type = ANY (p_types) AND state <> 'dead'
            AND (SELECT * FROM postbus._guarded_root(d.message_id, d.task_id)) = p_root_id
            THEN NOT EXISTS (SELECT FROM postbus._halted(d.task_id, d.after_end))
                AND NOT EXISTS (SELECT FROM postbus._halted(p_root_id, d.after_end)) END
        OFFSET p_count - 1);
END $$;

CREATE OR REPLACE FUNCTION postbus._pause_loop(p_root_id text, p_types text[], p_count integer, p_finding text) RETURNS boolean
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_halt text := (SELECT halt FROM postbus._tasks WHERE task_id = p_root_id);
BEGIN
    IF NOT postbus._has_piled_up(p_root_id, p_types, p_count) THEN
        RETURN false;
    END IF;
    -- A halt that came after the count has ended the loop, and a pause would hold up its undo.
    UPDATE postbus._tasks SET loop_found = p_finding
    WHERE task_id = p_root_id AND loop_found IS NULL AND NOT may_loop AND max_messages IS NULL
        AND halt IS NOT DISTINCT FROM v_halt;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    RETURN postbus._apply_pause(p_root_id);
END $$;

CREATE OR REPLACE FUNCTION postbus._loose_in_loop(p_types text[], p_senders text[])
RETURNS SETOF postbus._deliveries LANGUAGE sql STABLE AS $$
    SELECT d.* FROM postbus._deliveries d
    WHERE d.type = ANY (p_types) AND d.state NOT IN ('dead', 'paused') AND NOT d.stopping AND (
        SELECT (m.type, m.sender) IN (SELECT * FROM unnest(p_types, p_senders)) AND (root_id = '' OR (
            SELECT (s.type, s.sender) IN (SELECT * FROM unnest(p_types, p_senders)) FROM postbus.outbox s
            WHERE s.message_id = 'postbus.start:' || root_id))
        FROM postbus.outbox m, postbus._guarded_root(d.message_id, d.task_id) root_id WHERE m.message_id = d.message_id)
$$;

CREATE OR REPLACE FUNCTION postbus._put_off_loop(p_tenant text, p_types text[], p_senders text[]) RETURNS boolean LANGUAGE plpgsql
SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_after bigint := 0;
    v_ids bigint[];
BEGIN
    FOR round IN 1..50 LOOP
        v_ids := array(SELECT id FROM postbus._loose_in_loop(p_types, p_senders)
            WHERE tenant = p_tenant AND id > v_after AND state <> 'parked'
                AND (state = 'running' OR run_at < v_now + interval '30s') ORDER BY id);
        EXIT WHEN v_ids = '{}';
        v_after := v_ids[cardinality(v_ids)];
        UPDATE postbus._deliveries SET state = CASE state WHEN 'running' THEN 'ready' ELSE state END, worker = NULL,
            token = NULL, run_at = v_now + interval '1min'
        WHERE id = ANY (array(SELECT id FROM postbus._deliveries
            WHERE id = ANY (v_ids) AND state <> 'dead' AND NOT stopping FOR NO KEY UPDATE SKIP LOCKED));
    END LOOP;
    IF v_after > 0 THEN
        PERFORM postbus._request_recheck(array(SELECT name FROM postbus._workers));
    END IF;
    RETURN v_after > 0;
END $$;

CREATE OR REPLACE FUNCTION postbus._stop_loop(p_tenant text, p_types text[], p_senders text[], p_error text, p_batch integer)
RETURNS integer LANGUAGE plpgsql SET enable_nestloop = on
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v record;
    d postbus._deliveries;
    v_fresh bigint[];
BEGIN
    SELECT array_agg(id) AS ids, array_agg(mailbox) AS mailboxes INTO v
    FROM (SELECT * FROM postbus._loose_in_loop(p_types, p_senders) WHERE tenant = p_tenant
        ORDER BY id DESC LIMIT p_batch) batch;
    PERFORM postbus._lock_mailboxes(v.mailboxes);
    FOR d IN SELECT * FROM postbus._deliveries
        WHERE id = ANY (v.ids) AND state NOT IN ('dead', 'running') AND NOT stopping ORDER BY id DESC FOR UPDATE SKIP LOCKED
    LOOP
        d.has_clean_up := d.runs > 0;
        v_fresh := v_fresh || postbus._end_unfinished(d, 'dead', NULL, p_error, NULL);
    END LOOP;
    PERFORM postbus._notify_unclaimed(v_fresh);
    RETURN coalesce(cardinality(v.ids), 0);
END $$;

CREATE OR REPLACE FUNCTION postbus._due_chores() RETURNS text[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
BEGIN
    PERFORM postbus._check_primary();
    RETURN array_remove(ARRAY[
        (SELECT 'wake_waiters' FROM postbus._wakeups ORDER BY id LIMIT 1),
        (SELECT 'route_unrouted' FROM postbus._unrouted WHERE NOT checked LIMIT 1),
        (SELECT 'fail_unknown_asks' FROM postbus._unrouted WHERE fails_at <= v_now LIMIT 1),
        (SELECT 'time_out_tasks' FROM postbus._tasks WHERE deadline <= v_now AND NOT deadline_is_over LIMIT 1),
        (SELECT 'go_on_halting' FROM postbus._tasks WHERE ending = 'halting' LIMIT 1),
        (SELECT 'expire_leases' FROM postbus._leases WHERE expires_at <= v_now LIMIT 1),
        (SELECT 'look_for_loops' FROM postbus._unsampled()),
        (SELECT 'check_tasks' FROM postbus._stall_checks ORDER BY id LIMIT 1)], NULL);
END $$;

CREATE OR REPLACE FUNCTION postbus._wake_waiters() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_count integer;
    v_ids bigint[];
BEGIN
    WITH taken AS (
        DELETE FROM postbus._wakeups
        WHERE id = ANY (array(SELECT id FROM postbus._wakeups ORDER BY id LIMIT 200 FOR UPDATE SKIP LOCKED))
        RETURNING task_id, awaits
    )
    SELECT count(*), array_agg(s.delivery_id) INTO v_count, v_ids FROM taken w LEFT JOIN LATERAL (
        SELECT delivery_id FROM postbus._steps
        WHERE awaits = w.awaits AND coalesce(task_id, '') = coalesce(w.task_id, '') AND status = 'waiting' OFFSET 0
    ) s ON true;
    -- Running rows are locked too: one that is being suspended right now must be seen as waiting.
    SELECT array_agg(id) FILTER (WHERE state = 'waiting' AND run_at > v_now) INTO v_ids FROM (
        SELECT id, state, run_at FROM postbus._deliveries WHERE id = ANY (v_ids) ORDER BY id FOR NO KEY UPDATE) locked;
    IF v_ids IS NOT NULL THEN
        UPDATE postbus._deliveries SET run_at = v_now WHERE id = ANY (v_ids);
        PERFORM postbus._notify_unclaimed(v_ids);
    END IF;
    RETURN v_count;
END $$;

CREATE OR REPLACE FUNCTION postbus._route_unrouted() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_ids text[];
BEGIN
    PERFORM postbus._lock_routing();
    -- First those that missed a subscription, which claims wait for.
    v_ids := array(SELECT message_id FROM postbus._unrouted WHERE NOT checked ORDER BY routing_version LIMIT 5000);
    PERFORM postbus._route_again(v_ids);
    -- The interval is TIME_TO_START of _engine/unknown_agents.py.
    UPDATE postbus._unrouted u SET checked = true, fails_at = (
        SELECT postbus._clock() + interval '10s' FROM postbus.outbox m WHERE m.message_id = u.message_id AND wants_reply)
    WHERE message_id = ANY (v_ids);
    INSERT INTO postbus._stall_checks (task_id)
    SELECT DISTINCT task_id FROM postbus.outbox WHERE message_id = ANY (v_ids) AND task_id || '' IS NOT NULL;
    RETURN cardinality(v_ids);
END $$;

CREATE OR REPLACE FUNCTION postbus._withdraw_unknown_requests(p_ids text[], p_reasons text[]) RETURNS void LANGUAGE plpgsql
SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM postbus._lock_routing();
    WITH gone AS (
        DELETE FROM postbus._unrouted u WHERE message_id = ANY (p_ids) AND NOT EXISTS (
            SELECT FROM postbus.outbox m JOIN postbus._agents a ON a.name = m.recipient
            WHERE m.message_id = u.message_id OFFSET 0)
        RETURNING message_id
    ), recorded AS (
        INSERT INTO postbus._withdrawn (delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason)
        SELECT -position, postbus._clock(), 0, message_id, recipient, key, task_id,
            p_reasons[array_position(p_ids, message_id)]
        FROM postbus.outbox WHERE message_id = ANY (array(SELECT message_id FROM gone))
        ON CONFLICT DO NOTHING
    )
    UPDATE postbus._unrouted SET fails_at = NULL
    WHERE message_id = ANY (p_ids) AND message_id NOT IN (SELECT message_id FROM gone);
    PERFORM postbus._announce_answers(p_ids);
    -- A task that was started for one agent fails as an ask does.
    PERFORM postbus._set_outcome(task_id, 'failed', NULL, reason) FROM postbus._withdrawn
    WHERE message_id = ANY (p_ids) AND message_id || '' = 'postbus.start:' || task_id;
END $$;

CREATE OR REPLACE FUNCTION postbus._time_out_tasks() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := postbus._clock();
    v_task_ids text[] := array(SELECT task_id FROM postbus._tasks WHERE deadline <= v_now AND NOT deadline_is_over
        ORDER BY deadline LIMIT 200 FOR NO KEY UPDATE SKIP LOCKED);
    v_id text;
BEGIN
    UPDATE postbus._tasks SET deadline_is_over = true WHERE task_id = ANY (v_task_ids);
    FOR v_id IN SELECT task_id FROM postbus._tasks
        WHERE task_id = ANY (v_task_ids) AND halt IS NULL AND (outcome IS NULL OR postbus._has_outstanding(task_id))
        ORDER BY deadline
    LOOP
        PERFORM postbus._halt_tasks(ARRAY[v_id], 'timed_out', v_id);
    END LOOP;
    RETURN cardinality(v_task_ids);
END $$;

CREATE OR REPLACE FUNCTION postbus._go_on_halting() RETURNS integer LANGUAGE sql SET lock_timeout = '200ms'
AS $$ SELECT postbus._halt_batch(NULL) $$;

CREATE OR REPLACE FUNCTION postbus._work_left(p_task_id text) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._deliveries WHERE task_id = p_task_id
    UNION ALL SELECT * FROM postbus._open_child(p_task_id) LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._check_tasks() RETURNS integer LANGUAGE plpgsql SET lock_timeout = '200ms'
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_task_ids text[];
    v_wanted text[];
    v_locked text[];
    v_held text[];
    v_events postbus._outgoing[];
BEGIN
    WITH taken AS (
        DELETE FROM postbus._stall_checks
        WHERE id = ANY (array(SELECT id FROM postbus._stall_checks ORDER BY id LIMIT 2000 FOR UPDATE SKIP LOCKED))
        RETURNING task_id
    )
    SELECT coalesce(array_agg(DISTINCT task_id), '{}') INTO v_task_ids FROM taken;
    -- A task whose row is needed and held, as by a late start in a caller's open transaction, comes up again.
    v_wanted := array(SELECT task_id FROM postbus._tasks t WHERE task_id = ANY (v_task_ids) AND (ending IS NOT NULL
        OR (SELECT true FROM postbus._awaited a WHERE a.task_id = t.task_id LIMIT 1)
        OR outcome IS NULL AND NOT stall_reported AND (SELECT * FROM postbus._work_left(t.task_id)) IS NULL));
    v_locked := array(SELECT task_id FROM postbus._tasks WHERE task_id = ANY (v_wanted) FOR NO KEY UPDATE SKIP LOCKED);
    v_held := array(SELECT unnest(v_wanted) EXCEPT SELECT unnest(v_locked));
    INSERT INTO postbus._stall_checks (task_id) SELECT unnest(v_held);
    PERFORM postbus._go_on_ending(v_locked);
    -- A task that was pruned has no row, and counts as ended.
    PERFORM postbus._count_endings(v_locked || array(
        SELECT id FROM unnest(v_task_ids) id WHERE (SELECT true FROM postbus._tasks WHERE task_id = id) IS NULL));
    PERFORM postbus._wake_idle_waiters(v_task_ids);
    WITH stalled AS (
        UPDATE postbus._tasks t SET stall_reported = true
        WHERE task_id = ANY (v_locked) AND outcome IS NULL AND NOT stall_reported
            AND (SELECT * FROM postbus._work_left(t.task_id)) IS NULL
        RETURNING task_id, key, idle_outcome
    )
    SELECT array_agg(postbus._event('TaskStalled', json_build_object('task_id', task_id), task_id, key, NULL, 0, false))
    INTO v_events FROM stalled WHERE idle_outcome IS NULL OR NOT postbus._end_idle_task(task_id);
    IF v_events IS NOT NULL THEN
        PERFORM postbus._relay_batch(v_events, true);
    END IF;
    RETURN cardinality(v_task_ids) - cardinality(v_held);
END $$;

CREATE OR REPLACE VIEW postbus.messages AS
SELECT message_id, task_id, topic, key, type, sender, caused_by, postbus._jsonb(payload) AS payload, published_at,
    recipient, priority, nullif(tenant, '') AS tenant
FROM postbus.outbox;

CREATE OR REPLACE VIEW postbus.pending AS
SELECT d.message_id, d.task_id, d.agent, d.key,
    CASE
        WHEN d.state = 'running' THEN CASE
            WHEN EXISTS (SELECT FROM postbus._steps s WHERE s.delivery_id = d.id AND s.status = 'waiting' OFFSET 0)
            THEN 'waiting' ELSE 'running' END
        WHEN NOT d.stopping AND (SELECT postbus._is_paused(t) FROM postbus._tasks t WHERE t.task_id = d.task_id) THEN 'paused'
        WHEN d.run_at > statement_timestamp() + postbus._skipped() THEN CASE
            WHEN d.state = 'waiting' THEN 'waiting' WHEN d.runs > 0 THEN 'retrying' ELSE 'delayed' END
        WHEN d.mailbox IS NULL OR d.held THEN 'ready'
        ELSE coalesce(
            (SELECT CASE WHEN h.state IN ('dead', 'waiting', 'paused') THEN 'blocked' ELSE 'parked' END
             FROM postbus._deliveries h
             WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND h.held),
            d.state)
    END COLLATE "default" AS status,
    d.attempts, nullif(d.run_at, 'infinity') AS run_at, d.worker, d.type, d.priority, nullif(d.tenant, '') AS tenant
FROM postbus._deliveries d WHERE d.state <> 'dead';

CREATE OR REPLACE VIEW postbus.handled AS
SELECT message_id, task_id, agent, key, attempts, handled_at, started_at, worker, postbus._jsonb(reply) AS reply,
    nullif(tenant, '') AS tenant
FROM postbus.inbox;

CREATE OR REPLACE VIEW postbus.dead_letters AS
SELECT d.message_id, d.task_id, d.agent, d.key, d.attempts, f.error, f.traceback, f.failed_at, d.type,
    (SELECT postbus._jsonb(payload) FROM postbus.outbox m WHERE m.message_id = d.message_id) AS payload,
    nullif(d.tenant, '') AS tenant
FROM postbus._deliveries d LEFT JOIN LATERAL (
    SELECT error, traceback, failed_at FROM postbus._failures WHERE delivery_id = d.id ORDER BY id DESC LIMIT 1
) f ON true
WHERE d.state = 'dead';

CREATE OR REPLACE VIEW postbus.failures AS
SELECT message_id, task_id, agent, key, attempt, crashed, error, traceback, worker, started_at, failed_at,
    (SELECT nullif(tenant, '') FROM postbus.outbox m WHERE m.message_id = f.message_id) AS tenant
FROM postbus._failures f;

CREATE OR REPLACE VIEW postbus.withdrawn AS
SELECT message_id, task_id, agent, key, reason, withdrawn_at,
    (SELECT nullif(tenant, '') FROM postbus.outbox m WHERE m.message_id = w.message_id) AS tenant
FROM postbus._withdrawn w;

CREATE OR REPLACE VIEW postbus.unrouted AS
SELECT m.message_id, m.task_id, m.topic, m.type, m.published_at, m.recipient, nullif(m.tenant, '') AS tenant
FROM postbus._unrouted u JOIN postbus.outbox m USING (message_id);

CREATE OR REPLACE VIEW postbus.agent_states AS
SELECT agent, key, postbus._jsonb(state) AS state, updated_at, nullif(tenant, '') AS tenant FROM postbus._states;

CREATE OR REPLACE VIEW postbus.spending AS
SELECT at, tenant, task_id, agent, key, step, model, input_tokens, output_tokens, tokens, cost
FROM postbus._usage WHERE tenant <> ''
UNION ALL
SELECT at, NULL, task_id, agent, key, step, model, input_tokens, output_tokens, tokens, cost
FROM postbus._usage WHERE tenant = '';

CREATE OR REPLACE VIEW postbus.usage AS
SELECT task_id, agent, sum(tokens)::bigint AS tokens, coalesce(sum(cost), 0) AS cost, max(at) AS updated_at,
    min(model) FILTER (WHERE cost IS NULL) AS unpriced_model, nullif(u.tenant, '') AS tenant
FROM postbus._usage u GROUP BY task_id, agent, u.tenant;

CREATE OR REPLACE VIEW postbus._all_steps AS
SELECT * FROM postbus._steps
UNION ALL
SELECT * FROM postbus._steps_not_done n
WHERE NOT EXISTS (SELECT FROM postbus._steps s WHERE s.delivery_id = n.delivery_id AND s.name = n.name OFFSET 0);

CREATE OR REPLACE VIEW postbus._step_statuses AS
SELECT s.*, CASE
    WHEN s.status = 'started' THEN CASE WHEN d.state = 'running' AND d.started_at <= s.started_at AND s.raised IS NULL
        THEN 'running' ELSE 'outcome unknown' END
    WHEN s.status = 'waiting' AND d.id IS NULL THEN 'abandoned'
    ELSE s.status END AS shown_status,
    CASE WHEN s.kind = 'sleep' AND s.subject = 'retry' THEN 'retry' ELSE s.kind END AS shown_kind
FROM postbus._all_steps s LEFT JOIN postbus._deliveries d ON d.id = s.delivery_id WHERE s.kind NOT IN ('value', 'run');

CREATE OR REPLACE FUNCTION postbus._step_label(p_name text, p_subject text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN p_name ^@ 'postbus.' THEN p_name
        -- The turn of a member of an AutoGen team, or a call in it.
        WHEN p_name ~ '^[^/:]+:[0-9a-f]{8}-[0-9a-f]{4}(/|$)' AND (p_subject IS NULL OR p_name ~ '#\d+$')
        THEN concat_ws(' ', split_part(p_name, ':', 1), p_subject)
        WHEN p_subject IS NULL OR p_subject ~ '<lambda>' OR p_name ~ '^(cancel|replay):|^join:standing$'
        THEN coalesce(substring(p_name FROM '^[^\s\d:/#@.=(\[-]*[^\s\d:/#@.=(\[_-]'), 'step')
        -- An assistant's is its agent run and what that does, as in `writer/1/ask:call_7/critic#2 model`.
        WHEN p_subject ~ ' ' THEN regexp_replace(regexp_replace(p_subject, '^.*/\d+/[^/]+/', ''), '[@#+].* ', ' ')
        ELSE regexp_replace(p_subject, '^.*<locals>\.', '') END
$$;

CREATE OR REPLACE VIEW postbus.steps AS
SELECT s.message_id, s.task_id, s.agent, s.key, s.name, s.shown_kind AS kind, s.shown_status AS status,
    postbus._jsonb(s.result) AS result, s.error, s.started_at, s.finished_at, s.wake_at, s.awaits,
    postbus._step_key(s.message_id, s.agent, s.key, s.name) COLLATE "default" AS idempotency_key,
    CASE s.kind WHEN 'step' THEN postbus._step_label(s.name, s.subject) ELSE s.shown_kind END AS label,
    (SELECT nullif(tenant, '') FROM postbus.outbox m WHERE m.message_id = s.message_id) AS tenant
FROM postbus._step_statuses s;

CREATE OR REPLACE FUNCTION postbus._open_status(p_task_id text) RETURNS text LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN CASE
        WHEN EXISTS (SELECT FROM postbus.pending
            WHERE task_id = p_task_id AND status IN ('ready', 'running', 'retrying', 'parked')) THEN 'running'
        WHEN EXISTS (SELECT FROM postbus.pending WHERE task_id = p_task_id AND status <> 'blocked') THEN 'waiting'
        WHEN EXISTS (SELECT FROM postbus._deliveries WHERE task_id = p_task_id AND state || '' = 'dead') THEN 'failed'
        WHEN EXISTS (SELECT FROM postbus._deliveries WHERE task_id = p_task_id) THEN 'waiting'
        WHEN EXISTS (SELECT FROM postbus._open_child(p_task_id)) THEN 'waiting'
        ELSE 'stalled' END;
END $$;

CREATE OR REPLACE VIEW postbus.tasks AS
SELECT t.task_id, s.status, postbus._jsonb(t.result) AS result, coalesce(t.error, f.error) AS error, t.created_at,
    coalesce(t.finished_at, f.failed_at) AS finished_at, t.deadline, t.spent_tokens AS tokens, t.spent_cost AS cost,
    t.unpriced_model, t.parent_id,
    (SELECT postbus._jsonb(value) FROM postbus._progress p WHERE p.task_id = t.task_id) AS progress,
    nullif(t.tenant, '') AS tenant
FROM postbus._tasks t CROSS JOIN LATERAL (
    SELECT CASE WHEN t.outcome IS NOT NULL THEN t.outcome WHEN postbus._is_paused(t) THEN 'paused'
        ELSE postbus._open_status(t.task_id) END AS status OFFSET 0
) s LEFT JOIN LATERAL (
    SELECT agent || ': ' || error AS error, max(failed_at) OVER () AS failed_at FROM postbus.dead_letters l
    WHERE t.outcome IS NULL AND s.status = 'failed' AND l.task_id = t.task_id ORDER BY l.failed_at LIMIT 1
) f ON true;

CREATE OR REPLACE FUNCTION postbus._publish_from_sql(
    p_id text, p_type text, p_payload text, p_topic text, p_key text, p_task_id text, p_to text, p_tenant text
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    m postbus._outgoing;
BEGIN
    m.message_id := p_id;
    m.type := postbus._checked('type', coalesce(p_type, ''), 200);
    m.payload := postbus._checked('payload', coalesce(p_payload, ''), 67108864)::json;
    m.topic := postbus._checked('topic', coalesce(p_topic, p_type), 1000);
    m.task_id := postbus._checked('task_id', p_task_id, 1000);
    m.key := postbus._checked('key', coalesce(p_key, p_task_id, 'default'), 1000);
    m.recipient := postbus._checked('to_agent', p_to, 200);
    m.tenant := postbus._checked('tenant', p_tenant, 200);
    m.wants_reply := p_to IS NOT NULL;
    m.settings := '{"untyped": true, "origin": {}}';
    IF p_tenant ~ '^\s+$' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'postbus: tenant is blank; pass a value.';
    ELSIF p_to IS NOT NULL AND p_topic IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'postbus: a task goes to one agent or to a topic''s subscribers; pass to_agent or topic, not both.';
    ELSIF right(m.topic, 1) = '*' THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'postbus: the topic %L ends in *, which only a subscription may; name one topic.', m.topic);
    END IF;
    PERFORM postbus._relay_batch(ARRAY[m], true);
    RETURN p_id;
END $$;

CREATE OR REPLACE FUNCTION postbus.publish(
    type text, payload text, topic text DEFAULT NULL, key text DEFAULT NULL,
    task_id text DEFAULT NULL, id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus._publish_from_sql(
    coalesce(postbus._checked('id', id, 1000), gen_random_uuid()::text), type, payload, topic, key, task_id, NULL,
    tenant) $$;

CREATE OR REPLACE FUNCTION postbus.publish(
    type text, payload json, topic text DEFAULT NULL, key text DEFAULT NULL,
    task_id text DEFAULT NULL, id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus.publish(type, payload::text, topic, key, task_id, id, tenant) $$;

CREATE OR REPLACE FUNCTION postbus.publish(
    type text, payload jsonb, topic text DEFAULT NULL, key text DEFAULT NULL,
    task_id text DEFAULT NULL, id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus.publish(type, payload::text, topic, key, task_id, id, tenant) $$;

CREATE OR REPLACE FUNCTION postbus.start(
    type text, payload text, topic text DEFAULT NULL, key text DEFAULT NULL, task_id text DEFAULT NULL,
    to_agent text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    task_id := coalesce(task_id, gen_random_uuid()::text);
    PERFORM postbus._publish_from_sql(
        'postbus.start:' || task_id, type, payload, topic, key, task_id, to_agent, tenant);
    RETURN task_id;
END $$;

CREATE OR REPLACE FUNCTION postbus.start(
    type text, payload json, topic text DEFAULT NULL, key text DEFAULT NULL, task_id text DEFAULT NULL,
    to_agent text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus.start(type, payload::text, topic, key, task_id, to_agent, tenant) $$;

CREATE OR REPLACE FUNCTION postbus.start(
    type text, payload jsonb, topic text DEFAULT NULL, key text DEFAULT NULL, task_id text DEFAULT NULL,
    to_agent text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS text LANGUAGE sql
AS $$ SELECT postbus.start(type, payload::text, topic, key, task_id, to_agent, tenant) $$;

CREATE OR REPLACE FUNCTION postbus._write_chunks(
    p_ids bigint[], p_tokens bigint[], p_names text[], p_restarts integer[], p_texts text[], p_batch bigint
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    INSERT INTO postbus._chunks (
        written_at, delivery_id, batch, run, name, task_id, message_id, agent, key, text, restarts)
    SELECT postbus._clock(), d.id, p_batch, d.runs, c.name, d.task_id, d.message_id, d.agent, d.key, c.text, c.restarts
    FROM unnest(p_ids, p_tokens, p_names, p_restarts, p_texts) WITH ORDINALITY c (id, token, name, restarts, text, place),
        LATERAL (SELECT * FROM postbus._deliveries WHERE id = c.id AND token = c.token LIMIT 1) d
    ORDER BY c.place
    ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION postbus._clear_old_chunks(p_age float8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF pg_try_advisory_xact_lock(hashtext('postbus.chunks'), 0) THEN
        DELETE FROM postbus._chunks WHERE delivery_id IN (
            SELECT delivery_id FROM postbus._chunks c GROUP BY delivery_id
            HAVING max(written_at) < postbus._clock() - make_interval(secs => p_age)
                AND (SELECT d.state FROM postbus._deliveries d WHERE d.id = c.delivery_id) IS DISTINCT FROM 'running');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._write_progress(p_ids bigint[], p_tokens bigint[], p_values text[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    -- In the order of the tasks, so that two workers cannot deadlock.
    INSERT INTO postbus._progress (task_id, at, value)
    SELECT DISTINCT ON (d.task_id) d.task_id, postbus._clock(), p.value
    FROM unnest(p_ids, p_tokens, p_values) WITH ORDINALITY p (id, token, value, place),
        LATERAL (SELECT task_id FROM postbus._deliveries WHERE id = p.id AND token = p.token LIMIT 1) d
    WHERE d.task_id IS NOT NULL ORDER BY d.task_id, p.place DESC
    ON CONFLICT (task_id) DO UPDATE SET at = excluded.at, value = excluded.value;
END $$;

CREATE OR REPLACE FUNCTION postbus._is_still_ending(t postbus._tasks) RETURNS boolean LANGUAGE plpgsql STABLE
SET jit = off SET enable_seqscan = off AS $$
BEGIN
    IF t.ending IS DISTINCT FROM 'undoing' THEN
        RETURN t.ending IS NOT NULL;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM postbus._subtree(t.task_id) s, LATERAL (
            SELECT FROM postbus._deliveries d
            WHERE task_id = s.task_id AND starts_with(message_id || '', 'postbus.undo:')
                AND (state IN ('dead', 'paused')
                    OR (SELECT state IN ('dead', 'paused') FROM postbus._deliveries
                        WHERE agent = d.agent AND tenant = d.tenant AND key = d.key AND held))
            UNION ALL
            SELECT FROM postbus._undos u WHERE task_id = s.task_id AND published_at IS NOT NULL
                AND (SELECT true FROM postbus._unrouted WHERE message_id = 'postbus.undo:' || u.id)
            LIMIT 1) held);
END $$;

CREATE OR REPLACE FUNCTION postbus._number_task_events(p_task_id text) RETURNS bigint
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off SET work_mem = '64MB' AS $$
DECLARE
    v_last bigint;
    v_status text;
    v_added bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('postbus.events'), hashtext(p_task_id));
    IF NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = p_task_id) THEN   -- it went during the wait for the lock
        RETURN 0;
    END IF;
    SELECT coalesce(max(number), 0) INTO v_last FROM postbus._task_events WHERE task_id = p_task_id;
    SELECT data ->> 'status' INTO v_status FROM postbus._task_events
    WHERE task_id = p_task_id AND kind = 'status' ORDER BY number DESC LIMIT 1;
    -- One statement, so the status comes with all that led to it.
    WITH known AS MATERIALIZED (
        SELECT kind, source FROM postbus._task_events WHERE task_id = p_task_id
    ), fresh (at, rank, kind, source, data) AS (
        SELECT finished_at, 1, 'step', position, json_build_object(
            'message_id', message_id, 'agent', agent, 'key', key, 'name', name, 'kind', shown_kind, 'status', status,
            'error', error, 'finished_at', finished_at)
        FROM postbus._step_statuses WHERE task_id = p_task_id AND status IN ('done', 'failed', 'timed_out')
            AND position NOT IN (SELECT source FROM known WHERE kind = 'step')
        UNION ALL
        SELECT failed_at, 2, 'failure', id, json_build_object(
            'message_id', message_id, 'agent', agent, 'key', key, 'attempt', attempt, 'crashed', crashed,
            'error', error, 'failed_at', failed_at)
        FROM postbus._failures WHERE task_id = p_task_id AND id NOT IN (SELECT source FROM known WHERE kind = 'failure')
        UNION ALL
        SELECT handled_at, 3, 'handled', position, json_build_object(
            'message_id', message_id, 'agent', agent, 'key', key, 'attempts', attempts, 'worker', worker,
            'started_at', started_at, 'handled_at', handled_at)
        FROM postbus.inbox WHERE task_id = p_task_id
            AND position NOT IN (SELECT source FROM known WHERE kind = 'handled')
        UNION ALL
        SELECT published_at, 4, 'message', position, json_build_object('message_id', message_id)
        FROM postbus.outbox WHERE task_id = p_task_id
            AND position NOT IN (SELECT source FROM known WHERE kind = 'message')
        UNION ALL
        SELECT withdrawn_at, 5, 'withdrawn', source, json_build_object(
            'message_id', message_id, 'agent', agent, 'key', key, 'reason', reason, 'withdrawn_at', withdrawn_at)
        -- A replay brings a delivery back, and it may be withdrawn again.
        FROM postbus._withdrawn,
            hashtextextended(concat_ws('/', delivery_id, agent, key, extract(epoch FROM withdrawn_at)), 0) source
        WHERE task_id = p_task_id AND source NOT IN (SELECT k.source FROM known k WHERE kind = 'withdrawn')
        UNION ALL
        SELECT e.at, e.rank, 'child', source,
            json_build_object('task_id', c.task_id, 'status', e.status, 'error', e.error)
        FROM postbus._tasks c, LATERAL (
            SELECT c.created_at, 6, 'started', NULL
            UNION ALL
            SELECT finished_at, 7, status, error FROM postbus.tasks WHERE task_id = c.task_id
                AND (c.outcome IS NOT NULL
                    OR (SELECT true FROM postbus._deliveries
                        WHERE task_id = c.task_id AND state || '' = 'dead' LIMIT 1))
                AND (status = c.outcome OR status = 'failed')
        ) e (at, rank, status, error),
            hashtextextended(concat_ws('/', c.task_id, e.rank, extract(epoch FROM e.at)), 0) source
        WHERE c.parent_id = p_task_id AND source NOT IN (SELECT k.source FROM known k WHERE kind = 'child')
        UNION ALL
        SELECT at, 0, 'progress', source, json_build_object('value', value, 'reported_at', at)
        FROM postbus._progress, hashtextextended(value, 0) source
        WHERE task_id = p_task_id AND source NOT IN (SELECT k.source FROM known k WHERE kind = 'progress')
        UNION ALL
        SELECT 'infinity', 8, 'status', 0, json_build_object('task_id', task_id, 'status', status, 'error', error)
        FROM postbus.tasks WHERE task_id = p_task_id AND status IS DISTINCT FROM v_status
    )
    INSERT INTO postbus._task_events (task_id, number, kind, source, data)
    SELECT p_task_id, v_last + row_number() OVER (ORDER BY at, rank, source), kind, source, data FROM fresh;
    GET DIAGNOSTICS v_added = ROW_COUNT;
    -- Only the latest progress is kept, so the numbers have gaps.
    IF v_added > 0 THEN
        DELETE FROM postbus._task_events WHERE task_id = p_task_id AND kind = 'progress' AND number <= v_last
            AND EXISTS (SELECT FROM postbus._task_events
                WHERE task_id = p_task_id AND number > v_last AND kind = 'progress');
    END IF;
    -- A halt's clean-up and undo come after its status, which is told again as the stream's last event.
    INSERT INTO postbus._task_events (task_id, number, kind, source, data)
    SELECT p_task_id, v_last + v_added + 1, 'status', 0, data FROM postbus._task_events
    WHERE task_id = p_task_id AND kind = 'status'
        AND (SELECT kind FROM postbus._task_events WHERE task_id = p_task_id AND number = v_last + v_added) <> 'status'
        AND (SELECT halted_by IS NOT NULL AND NOT postbus._is_still_ending(t) FROM postbus._tasks t WHERE task_id = p_task_id)
    ORDER BY number DESC LIMIT 1;
    RETURN v_last + v_added + FOUND::integer;
END $$;

CREATE OR REPLACE VIEW postbus._live_workers AS
SELECT name AS worker, handles FROM postbus._workers WHERE name IN (SELECT worker FROM postbus.workers)
UNION ALL
SELECT name, handles FROM postbus._live_http_workers;

CREATE OR REPLACE VIEW postbus._open_task_statuses AS
SELECT t.task_id, t.created_at,
    CASE WHEN t.is_paused THEN 'paused' ELSE coalesce(
        (ARRAY['waiting', 'failed', 'waiting', 'running'])[d.rank],
        CASE WHEN t.task_id IN (SELECT DISTINCT parent_id FROM postbus._tasks WHERE parent_id IS NOT NULL AND outcome IS NULL)
            THEN 'waiting' ELSE 'stalled' END) END AS status
FROM (SELECT task_id, created_at, postbus._is_paused(own) AS is_paused FROM postbus._tasks own WHERE outcome IS NULL) t
FULL JOIN (
    SELECT d.task_id, max(CASE
        WHEN d.state = 'dead' THEN 2
        WHEN d.state = 'running' THEN CASE
            WHEN EXISTS (SELECT FROM postbus._steps s WHERE s.delivery_id = d.id AND s.status = 'waiting' OFFSET 0)
            THEN 3 ELSE 4 END
        WHEN d.run_at > (SELECT statement_timestamp() + postbus._skipped()) THEN CASE
            WHEN d.state <> 'waiting' AND d.runs > 0 THEN 4 ELSE 3 END
        WHEN d.mailbox IS NULL OR d.held THEN 4
        ELSE coalesce(
            (SELECT CASE WHEN h.state IN ('dead', 'waiting', 'paused') THEN 1 ELSE 4 END
             FROM postbus._deliveries h
             WHERE h.agent = d.agent AND h.tenant = d.tenant AND h.key = d.key AND h.held),
            CASE WHEN d.state IN ('ready', 'parked') THEN 4 ELSE 3 END)
        END) AS rank
    FROM postbus._deliveries d GROUP BY d.task_id
) d ON d.task_id = t.task_id
WHERE coalesce(t.task_id, '') <> '';

CREATE OR REPLACE VIEW postbus._backlog AS
SELECT agent, type, run_at, task_id, tenant FROM postbus._deliveries
WHERE state IN ('ready', 'waiting') AND run_at <= (SELECT statement_timestamp() + postbus._skipped())
UNION ALL
SELECT agent, type, run_at, task_id, tenant FROM postbus._deliveries
WHERE state = 'parked' AND mailbox IS NOT NULL AND NOT held;

CREATE OR REPLACE VIEW postbus._unserved AS
SELECT * FROM (SELECT agent, type, count(*), min(run_at) AS since FROM postbus._backlog GROUP BY agent, type OFFSET 0) b
WHERE NOT EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles -> b.agent ?| ARRAY[b.type, '*']);

CREATE OR REPLACE VIEW postbus._agent_counts AS
SELECT agent, a.name IS NOT NULL AS is_declared, a.concurrency, a.rate_count, a.rate_period,
    coalesce(d.pending, 0) AS pending, coalesce(d.running, 0) AS running, coalesce(d.dead, 0) AS dead,
    coalesce(b.backlog, 0) AS backlog, b.since, coalesce(w.workers, 0) AS workers
FROM (SELECT name AS agent, * FROM postbus._agents) a
FULL JOIN (
    SELECT agent, count(*) FILTER (WHERE state <> 'dead') AS pending,
        count(*) FILTER (WHERE state = 'running') AS running, count(*) FILTER (WHERE state = 'dead') AS dead
    FROM postbus._deliveries GROUP BY agent) d USING (agent)
LEFT JOIN (SELECT agent, count(*) AS backlog, min(run_at) AS since FROM postbus._backlog GROUP BY agent) b USING (agent)
LEFT JOIN (
    SELECT agent COLLATE "C", count(*) AS workers FROM postbus.workers, unnest(agents) agent GROUP BY 1
) w USING (agent);

CREATE OR REPLACE FUNCTION postbus._reading() RETURNS postbus._samples LANGUAGE sql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
    SELECT postbus._clock(),
        (SELECT last_value * is_called::integer FROM postbus.outbox_position_seq),
        (SELECT last_value * is_called::integer FROM postbus.inbox_position_seq),
        (SELECT last_value * is_called::integer FROM postbus._failures_id_seq),
        count(*), greatest(extract(epoch FROM postbus._clock() - min(run_at)), 0)::float8
    FROM postbus._backlog
$$;

CREATE OR REPLACE FUNCTION postbus._record_sample() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := postbus._clock();
BEGIN
    IF NOT EXISTS (SELECT FROM postbus._samples WHERE at > v_now - interval '9 seconds' AND at <= v_now)
        AND pg_try_advisory_xact_lock(hashtext('postbus.sample'), 0)
    THEN
        INSERT INTO postbus._samples SELECT * FROM postbus._reading() ON CONFLICT DO NOTHING;
        DELETE FROM postbus._samples WHERE at < v_now - interval '7 days 3 hours';
    END IF;
END $$;

CREATE OR REPLACE VIEW postbus.undos AS
SELECT u.task_id, u.id AS position, u.name AS step, u.message ->> 'type' AS type,
    postbus._jsonb(u.message ->> 'payload') AS payload, m.message_ids[cardinality(m.message_ids)] AS message_id,
    CASE WHEN u.published_at IS NULL THEN (
        SELECT CASE WHEN halt IS NOT NULL AND postbus._would_undo(t, u) THEN 'due' ELSE 'stored' END
        FROM postbus._tasks t WHERE t.task_id = u.task_id)
    ELSE coalesce(
        (SELECT min(CASE state WHEN 'dead' THEN 'dead' ELSE 'published' END) FROM postbus._deliveries d
         WHERE d.task_id = u.task_id AND d.message_id || '' = ANY (m.message_ids)),
        (SELECT 'unrouted' FROM postbus._unrouted WHERE message_id = m.message_ids[1]),
        (SELECT 'done' FROM postbus.inbox WHERE message_id = ANY (m.message_ids) LIMIT 1),
        'discarded') END AS status,
    u.published_at, (SELECT nullif(tenant, '') FROM postbus._tasks t WHERE t.task_id = u.task_id) AS tenant
FROM postbus._undos u, LATERAL (
    -- A corrected payload gives the message a new id.
    WITH RECURSIVE versions (message_id) AS (
        SELECT ('postbus.undo:' || u.id) COLLATE "C" WHERE u.published_at IS NOT NULL
        UNION ALL
        SELECT unnest(array(SELECT substr(reason, length('replaced by ') + 1) COLLATE "C" FROM postbus._withdrawn w
            WHERE w.message_id = versions.message_id AND starts_with(reason, 'replaced by ')))
        FROM versions
    )
    SELECT array(SELECT message_id FROM versions) AS message_ids
) m;

CREATE OR REPLACE FUNCTION postbus._ending_ancestor(p_ancestors text[]) RETURNS text LANGUAGE plpgsql STABLE STRICT
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT task_id FROM postbus._tasks
        WHERE task_id = ANY (p_ancestors) AND (halt IS NOT NULL OR outcome = 'failed')
        ORDER BY array_position(p_ancestors, task_id) LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION postbus._is_undone(t postbus._tasks) RETURNS boolean LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    -- A descendant with no outcome is one that the halt has yet to reach. A sweeper that comes late may time one out
    -- by its own deadline, although this task's came first.
    RETURN t.halted_by IS NOT NULL AND EXISTS (SELECT FROM postbus._subtree(t.task_id) s WHERE (
        SELECT true FROM postbus._tasks c, postbus._undos u
        WHERE c.task_id = s.task_id AND u.task_id = s.task_id
            AND (c.outcome IS NULL OR c.halt IS NOT NULL AND postbus._would_undo(c, u) AND (c.halted_by = t.halted_by
                OR c.halt = 'timed_out' AND c.finished_at >= t.deadline)) LIMIT 1));
END $$;

CREATE OR REPLACE FUNCTION postbus._is_final(t postbus._tasks) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN t.halt = 'cancelled' THEN true
        WHEN t.halt IS NULL AND t.outcome IS DISTINCT FROM 'failed' THEN false
        WHEN postbus._ending_ancestor(t.ancestors) IS NOT NULL THEN true
        ELSE postbus._is_undone(t) END
$$;

CREATE OR REPLACE VIEW postbus._outstanding_tasks AS
SELECT DISTINCT unnest(t.ancestors || t.task_id) AS task_id FROM postbus._tasks t
WHERE task_id IN (SELECT task_id FROM postbus._deliveries WHERE state <> 'dead');

CREATE OR REPLACE FUNCTION postbus._statuses_of(p_task_ids text[]) RETURNS TABLE (task_id text, status text)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_open text[] := array(
        SELECT t.task_id FROM postbus._tasks t WHERE t.task_id = ANY (p_task_ids) AND outcome IS NULL);
BEGIN
    RETURN QUERY SELECT t.task_id, outcome FROM postbus._tasks t
        WHERE t.task_id = ANY (p_task_ids) AND outcome IS NOT NULL;
    IF cardinality(v_open) > 500 THEN
        RETURN QUERY SELECT * FROM (SELECT o.task_id, o.status FROM postbus._open_task_statuses o OFFSET 0) o
            WHERE o.task_id = ANY (v_open);
    ELSE
        RETURN QUERY SELECT id, (SELECT v.status FROM postbus.tasks v WHERE v.task_id = id) FROM unnest(v_open) id;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION postbus._last_failure(p_delivery_id bigint) RETURNS SETOF postbus._failures LANGUAGE sql STABLE
AS $$ SELECT * FROM postbus._failures WHERE delivery_id = p_delivery_id ORDER BY id DESC LIMIT 1 $$;

CREATE OR REPLACE FUNCTION postbus._listed(p_delivery_id bigint) RETURNS TABLE (ref text, error text) LANGUAGE sql STABLE AS $$
    SELECT p_delivery_id || '.' || coalesce(f.id, 0),
        CASE WHEN length(left(f.error, 1001)) > 1000 THEN left(f.error, 1000) || ' [...]' ELSE f.error END
    FROM (SELECT) one LEFT JOIN postbus._last_failure(p_delivery_id) f ON true
$$;

CREATE OR REPLACE FUNCTION postbus._is_shown(s postbus._steps) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT s.kind NOT IN ('value', 'run') AND (s.kind, s.subject) IS DISTINCT FROM ('sleep', 'retry') $$;

CREATE OR REPLACE FUNCTION postbus._went_on_after(s postbus._steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM postbus._steps l
        WHERE l.delivery_id = s.delivery_id AND l.name <> s.name AND postbus._is_shown(l)
            AND (l.name = s.within OR l.started_at > s.finished_at AND coalesce(l.seen > s.seen, true))
            AND (l.fork IS NOT NULL OR l.seen IS NOT NULL OR l.version IS NULL))
$$;

CREATE OR REPLACE FUNCTION postbus._is_failed_join(s postbus._steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN s.kind <> 'join' THEN false WHEN s.status <> 'done' THEN s.status = 'failed'
        ELSE EXISTS (SELECT FROM json_array_elements(s.result::json) ending WHERE ending ->> 1 <> 'completed') END
$$;

CREATE OR REPLACE FUNCTION postbus._is_unanswered(s postbus._steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT s.kind IN ('ask', 'join') AND s.raised IS NULL AND CASE
        WHEN s.status = 'failed' OR postbus._is_failed_join(s) THEN NOT postbus._went_on_after(s)
        ELSE s.status IN ('waiting', 'abandoned') END
$$;

CREATE OR REPLACE FUNCTION postbus._as_named(p_name text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN p_name ~ '[[:cntrl:]''\\]' THEN '' ELSE '''' || p_name || '''' END $$;

CREATE OR REPLACE FUNCTION postbus._stored_failure(p_delivery_id bigint) RETURNS TABLE (name text, kind text, status text)
LANGUAGE sql STABLE AS $$
    SELECT s.name, s.kind, s.status FROM postbus._last_failure(p_delivery_id) f, postbus._steps s
    WHERE s.delivery_id = p_delivery_id AND CASE
        WHEN s.status = 'timed_out' THEN starts_with(f.error, 'TimeoutError')
        WHEN s.kind = 'join' THEN postbus._is_failed_join(s) AND postbus._went_on_after(s)
            AND starts_with(f.error, coalesce('Reject: ' || left(s.error, 200), 'TaskFailed'))
        WHEN s.status <> 'failed' THEN false
        WHEN s.kind = 'ask' THEN starts_with(f.error, 'AskFailed: ' || left(s.error, 200)) AND postbus._went_on_after(s)
        ELSE strpos(f.error, 'That error is stored with step ' || postbus._as_named(s.name)) > 0 END
    ORDER BY s.kind = 'step' DESC, s.seen DESC NULLS LAST, s.position DESC LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._unsettled_steps(p_delivery_id bigint) RETURNS SETOF postbus._steps LANGUAGE sql STABLE AS $$
    SELECT * FROM postbus._steps WHERE delivery_id = p_delivery_id AND status = 'started' AND (
        raised IS NULL OR (SELECT strpos(error, '`postbus settle`') > 0 FROM postbus._last_failure(p_delivery_id)))
$$;

CREATE OR REPLACE FUNCTION postbus._may_correct(s postbus._steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT s.once AND s.status = 'done' AND (s.actor IS NOT NULL OR EXISTS (
        SELECT FROM postbus._last_failure(s.delivery_id)
        WHERE starts_with(error, 'Reject: The stored result of ' || postbus._as_named(s.name))))
$$;

CREATE OR REPLACE FUNCTION postbus._steps_to_settle(p_delivery_id bigint) RETURNS TABLE (
    name text, status text, result text, actor text, schema text, started_at timestamptz, place bigint, ref text
) LANGUAGE sql STABLE AS $$
    SELECT s.name, s.status, s.result, s.actor, s.schema, s.started_at, s.position,
        left(encode(sha256(convert_to(concat_ws(' ', s.position, s.status, s.result, CASE s.status WHEN 'started' THEN ROW(
            (SELECT runs FROM postbus._deliveries WHERE id = s.delivery_id),
            (SELECT id FROM postbus._last_failure(s.delivery_id)))::text END), 'UTF8')), 'hex'), 10)
    FROM postbus._all_steps s WHERE s.delivery_id = p_delivery_id AND CASE
        WHEN s.once AND s.status = 'done' THEN postbus._may_correct(ROW(s.*)::postbus._steps)
        ELSE s.status IN ('started', 'not done') END
$$;

CREATE OR REPLACE FUNCTION postbus._shortened(p_text text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN length(left(p_text, 201)) > 200 THEN left(p_text, 197) || '...' ELSE p_text END $$;

CREATE OR REPLACE FUNCTION postbus._payload_argument(p_payload text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN octet_length(p_payload) <= 2000 THEN p_payload ELSE 'JSON' END $$;

CREATE OR REPLACE FUNCTION postbus._passes_filter(
    m postbus.outbox, p_task_id text, p_types text[], p_topic text, p_key text, p_sender text, p_tenant text
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (p_task_id IS NULL OR m.task_id = p_task_id) AND (p_types IS NULL OR m.type = ANY (p_types))
        AND (p_topic IS NULL OR m.topic = p_topic OR right(p_topic, 1) = '*' AND m.topic ^@ left(p_topic, -1))
        AND (p_key IS NULL OR m.key = p_key) AND (p_sender IS NULL OR m.sender = p_sender)
        AND (p_tenant IS NULL OR m.tenant = p_tenant)
$$;

CREATE OR REPLACE VIEW postbus._open_waits AS
SELECT postbus._wait_id(w) AS wait_id, w.position, w.delivery_id, w.name AS step, w.task_id, w.message_id, w.agent, w.key,
    w.awaits AS name, w.prompt, w.details, w.schema, w.question, w.started_at, w.wake_at,
    postbus._is_over(t, d.after_end, statement_timestamp() + postbus._skipped()) AS is_over, t.tenant
FROM postbus._steps w JOIN postbus._deliveries d ON d.id = w.delivery_id AND d.state <> 'dead'
JOIN postbus._tasks t ON t.task_id = w.task_id
WHERE w.status = 'waiting' AND w.kind = 'signal' AND w.awaits IS NOT NULL
    AND coalesce(w.wake_at, 'infinity') > (SELECT postbus._clock())
    AND NOT EXISTS (
        SELECT FROM postbus._signals g WHERE g.task_id = w.task_id AND g.name = w.awaits AND g.taken_at IS NULL
            AND coalesce(g.wait_id = postbus._wait_id(w), w.question IS NULL));

CREATE OR REPLACE VIEW postbus.waits AS
SELECT wait_id, task_id, agent, key, name, prompt, postbus._jsonb(details) AS details, postbus._jsonb(schema) AS schema,
    started_at AS asked_at, nullif(tenant, '') AS tenant
FROM postbus._open_waits WHERE NOT is_over;

CREATE OR REPLACE VIEW postbus._audit AS
SELECT * FROM (
    SELECT at, actor, event AS action, task_id, detail AS details, id AS place, false AS is_signal,
        (SELECT string_agg(replace(key, '_', ' ') || ': ' || postbus._shortened(value), '; ' ORDER BY key)
         FROM jsonb_each_text(postbus._jsonb(detail))) AS summary,
        detail AS searched, tenant AS own_tenant
    FROM postbus._task_log
    UNION ALL
    SELECT sent_at, actor, CASE WHEN wait_id IS NULL THEN 'signalled' ELSE 'answered' END, task_id,
        '{' || concat_ws(', ', '"prompt": ' || to_json(prompt)::text, '"details": ' || details, '"value": ' || value,
            '"set_aside": ' || to_json(unused)::text, '"name": ' || to_json(name)::text,
            '"wait_id": ' || to_json(wait_id)::text) || '}',
        position, true,
        concat_ws(' ', postbus._shortened(coalesce(prompt, name)), postbus._shortened(details), '->',
            postbus._shortened(value), '(set aside: ' || postbus._shortened(unused) || ')'),
        concat_ws(E'\n', prompt, details, value, unused, name, wait_id), ''
    FROM (
        SELECT *, CASE
            WHEN taken_at IS NOT NULL OR wait_id IS NULL THEN set_aside
            WHEN NOT EXISTS (
                SELECT FROM postbus._steps s JOIN postbus._deliveries d ON d.id = s.delivery_id
                WHERE s.delivery_id = split_part(g.wait_id, '-', 1)::bigint AND postbus._wait_id(s) = g.wait_id
                    AND s.status = 'waiting')
            THEN 'Its wait ended without it.' END AS unused
        FROM postbus._signals g
    ) signals
) records WHERE NOT is_signal OR actor IS NOT NULL;

CREATE OR REPLACE VIEW postbus.audit AS
SELECT at, actor, action, task_id, postbus._jsonb(details) AS details,
    nullif(coalesce((SELECT t.tenant FROM postbus._tasks t WHERE t.task_id = a.task_id), own_tenant), '') AS tenant
FROM postbus._audit a;

CREATE OR REPLACE FUNCTION postbus._earlier_answer(p_delivery_id bigint, p_step text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('%s answered %s to: %s', coalesce(g.actor, 'Someone'), postbus._shortened(g.value),
        concat_ws(' ', postbus._shortened(old.prompt), postbus._shortened(old.details)))
    FROM postbus._steps s JOIN postbus._steps old USING (delivery_id, kind, subject)
    JOIN postbus._signals g ON g.wait_id = postbus._wait_id(old) AND g.taken_at IS NULL
    WHERE s.delivery_id = p_delivery_id AND s.name = p_step AND s.kind = 'signal' AND old.status = 'abandoned'
    ORDER BY g.position DESC LIMIT 1
$$;

CREATE TABLE postbus._retentions (
    agent text COLLATE "C",
    retention float8,
    seen_at timestamptz NOT NULL,           -- when such a worker last joined, or a pass last found one running
    PRIMARY KEY (agent, retention)
);

CREATE TABLE postbus._prune_progress (
    setting text COLLATE "C" PRIMARY KEY,
    active_at timestamptz NOT NULL,         -- the last batch of a pass
    finished_at timestamptz NOT NULL        -- the end of the last whole pass
);

CREATE OR REPLACE VIEW postbus._task_endings AS
SELECT task_id, outcome, finished_at, has_deliveries,
    (SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND state || '' <> 'dead' LIMIT 1)
        OR outcome IS NULL AND (is_paused OR has_deliveries IS NULL)
        OR ending IS NOT NULL AND (ending <> 'undoing' OR coalesce(
            (SELECT false FROM postbus._tasks c WHERE c.parent_id = t.task_id AND c.ending IS NOT NULL LIMIT 1),
            (SELECT false FROM postbus.undos WHERE task_id = t.task_id AND status IN ('dead', 'unrouted') LIMIT 1),
            true)) AS is_unfinished,
    -- A new deadline, for it or for the ancestor whose time-out reached it, has it go on, unless there was an undo.
    CASE WHEN halt = 'timed_out' THEN (
        SELECT top.halt = 'timed_out'
            AND (SELECT true FROM postbus.undos WHERE task_id = top.task_id AND status <> 'stored' LIMIT 1) IS NULL
        FROM postbus._tasks top WHERE top.task_id = coalesce(postbus._ending_ancestor(t.ancestors), t.task_id)) END
        AS may_reopen
FROM (
    SELECT *, postbus._is_paused(t) AS is_paused,
        (SELECT true FROM postbus._deliveries WHERE task_id = t.task_id LIMIT 1) AS has_deliveries
    FROM postbus._tasks t
) t;

CREATE OR REPLACE FUNCTION postbus._is_spared(p_message_id text, p_sender text, p_agents text[])
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true WHERE p_sender = ANY (p_agents)
        OR (SELECT true FROM postbus.inbox WHERE message_id = p_message_id AND agent || '' = ANY (p_agents) LIMIT 1)
        OR (SELECT true FROM postbus._withdrawn w WHERE message_id = p_message_id AND (agent || '' = ANY (p_agents)
            OR p_sender IS NULL AND (SELECT true FROM postbus._agents WHERE name = w.agent) IS NULL) LIMIT 1)
$$;

CREATE OR REPLACE FUNCTION postbus._may_go_on(p_task_id text, p_prune_dead boolean, p_prune_timed_out boolean)
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._task_endings WHERE task_id = p_task_id
        AND (is_unfinished OR NOT p_prune_dead AND has_deliveries OR NOT p_prune_timed_out AND may_reopen)
$$;

CREATE OR REPLACE FUNCTION postbus._mailbox_has_work(p_agent text, p_tenant text, p_key text, p_prune_dead boolean)
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true
    WHERE (SELECT true FROM postbus._deliveries
            WHERE agent = p_agent AND tenant = p_tenant AND key = p_key AND held AND state <> 'dead')
        OR (SELECT true FROM postbus._mailbox_queue(p_agent, p_tenant, p_key) LIMIT 1)
        OR (p_agent, p_tenant, p_key) IN (
            SELECT agent, tenant, key FROM postbus._deliveries
            WHERE state = 'paused' OR state = 'dead' AND NOT p_prune_dead)
$$;

CREATE OR REPLACE FUNCTION postbus._mailbox_in_use(
    p_agent text, p_tenant text, p_key text, p_cutoff timestamptz, p_prune_dead boolean
) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true WHERE (SELECT handled_at >= p_cutoff FROM postbus.inbox
            WHERE agent = p_agent AND tenant = p_tenant AND key = p_key AND ordinal IS NOT NULL
            ORDER BY position DESC LIMIT 1)
        OR EXISTS (SELECT FROM postbus._mailbox_has_work(p_agent, p_tenant, p_key, p_prune_dead))
$$;

CREATE OR REPLACE FUNCTION postbus._history_in_use(
    p_agent text, p_tenant text, p_key text, p_task_id text, p_cutoff timestamptz, p_prune_dead boolean,
    p_prune_timed_out boolean
) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true WHERE p_key IS DISTINCT FROM p_task_id
            AND EXISTS (SELECT FROM postbus._may_go_on(p_key, p_prune_dead, p_prune_timed_out))
        OR p_agent = ANY (array(SELECT agent FROM postbus._history_readers))
            AND EXISTS (SELECT FROM postbus._mailbox_in_use(p_agent, p_tenant, p_key, p_cutoff, p_prune_dead))
$$;

CREATE TABLE postbus._browser_sessions (
    digest bytea PRIMARY KEY,
    expires_at timestamptz NOT NULL         -- by the real clock, like the cookie's own expiry
);

CREATE OR REPLACE FUNCTION postbus.grant_access(role name, access text) RETURNS void LANGUAGE plpgsql AS $$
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

CREATE OR REPLACE FUNCTION postbus._refuse() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = 'PB003', MESSAGE = 'The Postbus schema was migrated by a later version of Postbus, '
        'and no longer fits this one. Upgrade Postbus here, and start the process again.';
END $$;

CREATE OR REPLACE FUNCTION postbus._take_turn(text, integer, postbus._step_write[], postbus._finished[], postbus._unfinished[],
    bigint, integer, text[], timestamptz[], bigint[], text[], integer) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._resync(text, integer, bigint[]) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._register(jsonb) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._publish(postbus._message[]) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._relay(postbus._message[], boolean) RETURNS bigint[] RETURN postbus._refuse()::bigint[];

CREATE OR REPLACE FUNCTION postbus._signal(text, text, text, text) RETURNS boolean RETURN postbus._refuse()::boolean;

CREATE OR REPLACE FUNCTION postbus._subscribe(text, text, text) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._end_task(text, text, text, text) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._mark_commit() RETURNS postbus._commits RETURN postbus._refuse()::postbus._commits;

CREATE OR REPLACE FUNCTION postbus._chores_due() RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._take_sample() RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._see_http_worker(text, text, jsonb) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._extend_lease(bigint, bigint, float8) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._end_lease(bigint, bigint, postbus._finished[], postbus._unfinished[])
    RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE FUNCTION postbus._number_events(text) RETURNS text RETURN postbus._refuse();

CREATE OR REPLACE VIEW postbus._subscriptions AS SELECT topic, type, agent, key, created_at FROM postbus._subscribers
WHERE postbus._refuse() IS NULL;

CREATE OR REPLACE FUNCTION postbus._now() RETURNS timestamptz RETURN postbus._refuse()::timestamptz;

CREATE OR REPLACE FUNCTION postbus._require_primary() RETURNS void LANGUAGE sql AS 'SELECT postbus._refuse()';

CREATE OR REPLACE VIEW postbus._hosting AS SELECT * FROM postbus._live_workers WHERE postbus._refuse() IS NULL;

CREATE OR REPLACE VIEW postbus.approvals AS
SELECT task_id, name AS signal, agent, details ->> 'tool' AS tool, details -> 'arguments' AS arguments, asked_at, wait_id,
    (SELECT tenant FROM postbus.messages m WHERE m.message_id = calls.message_id) AS tenant
FROM (
    SELECT wait_id, task_id, message_id, name, agent, postbus._jsonb(details) AS details, started_at AS asked_at
    FROM postbus._open_waits WHERE question = 'approval' AND name ^@ 'approve:' AND NOT is_over
) calls;

CREATE INDEX memories_by_tenant ON postbus.memories (tenant) WHERE tenant <> '';

CREATE INDEX said_by_tenant ON postbus._chat_entries (tenant) WHERE tenant <> '';

CREATE INDEX hub_calls_by_tenant ON postbus._chat_hub_calls (tenant) WHERE tenant <> '';

CREATE INDEX hub_calls_by_task ON postbus._chat_hub_calls (task_id) WHERE task_id IS NOT NULL;

CREATE INDEX hub_calls_by_message ON postbus._chat_hub_calls (message_id) WHERE message_id IS NOT NULL;

CREATE OR REPLACE FUNCTION postbus._chat_hub_topic(tenant text, key text, name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT 'postbus.hub:' || left(encode(sha256(
        CASE tenant WHEN '' THEN ''::bytea ELSE convert_to(tenant, 'UTF8') || decode('00', 'hex') END
        || convert_to(key, 'UTF8')), 'hex'), 16) || '/' || name
$$;

CREATE OR REPLACE VIEW postbus._chat_texts AS
SELECT s.id, s.seq, s.said_at, s.position, s.conversation, s.task_id, s.message_id, b.body, s.tenant
FROM postbus._chat_entries s CROSS JOIN LATERAL (
    SELECT CASE
        WHEN s.body IS NOT NULL THEN s.body
        WHEN s.replier IS NULL THEN (SELECT payload FROM postbus.outbox WHERE message_id = s.message_id)
        ELSE (SELECT reply FROM postbus.inbox
            WHERE message_id = s.message_id AND agent = s.replier AND key = s.replier_key AND reply_type <> '*')
    END AS body OFFSET 0
) b WHERE b.body IS NOT NULL;

CREATE OR REPLACE VIEW postbus.transcripts AS
SELECT task_id, conversation, position, coalesce(j ->> 'speaker', 'user') AS speaker,
    coalesce(j ->> 'text', '') AS text, nullif(j -> 'data', 'null') AS data, j ->> 'handoff' AS handoff,
    CASE jsonb_typeof(j -> 'tokens') WHEN 'number' THEN (j -> 'tokens')::bigint ELSE 0 END AS tokens, said_at,
    (j -> 'truncated' = 'true') IS TRUE AS truncated, nullif(tenant, '') AS tenant
FROM postbus._chat_texts, postbus._jsonb(body) j;

CREATE OR REPLACE PROCEDURE postbus._chat_append(
    p_id uuid, p_tenant text, p_conversation text, p_task_id text, p_message_id text, p_replier text,
    p_replier_key text, p_body text
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('postbus.conversation'), hashtext(p_tenant || p_conversation));
    INSERT INTO postbus._chat_entries (
        id, said_at, position, conversation, task_id, message_id, replier, replier_key, body, tenant)
    SELECT p_id, postbus._clock(), coalesce(max(position), 0) + 1, p_conversation, p_task_id, p_message_id, p_replier,
        p_replier_key, CASE WHEN NOT EXISTS (
            SELECT FROM postbus.outbox WHERE message_id = p_message_id
                AND CASE WHEN p_replier IS NULL THEN payload = p_body ELSE wants_reply END
        ) THEN p_body END, p_tenant
    FROM (SELECT position FROM postbus._chat_entries WHERE conversation = p_conversation AND tenant = p_tenant
        ORDER BY position DESC LIMIT 1) latest
    ON CONFLICT (id) DO NOTHING;
END $$;

CREATE OR REPLACE PROCEDURE postbus._chat_add_to_history(
    p_said uuid, p_agent text, p_tenant text, p_key text, p_own boolean, p_body text
) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._chat_histories (said, agent, tenant, key, own, body)
    SELECT id, p_agent, p_tenant, p_key, p_own, CASE WHEN p_body IS NOT NULL
        THEN nullif(p_body, (SELECT body FROM postbus._chat_texts WHERE id = p_said)) END
    FROM postbus._chat_entries WHERE id = p_said AND tenant || '' = p_tenant AND NOT EXISTS (
        SELECT FROM postbus._chat_histories WHERE said = p_said AND agent || '' = p_agent AND key = p_key);
END $$;

CREATE OR REPLACE VIEW postbus._chat_stopped_turns AS
SELECT agent, tenant, key, task_id, message_id, withdrawn_at, position, due_at FROM postbus._stopped_deliveries s
WHERE (type = 'postbus.ChatMessage' OR NOT type ^@ 'postbus.') AND NOT topic ^@ 'postbus.hub:'
    AND 'postbus.Turn' = ANY (agent_types)
    AND ('postbus.Begin' <> ALL (agent_types) OR message_id = 'postbus.start:' || task_id)
    AND (SELECT true FROM postbus._chat_histories WHERE agent || '' = s.agent AND said = ANY (array(
        SELECT id FROM postbus._chat_entries WHERE task_id = s.task_id AND message_id = s.message_id)) LIMIT 1) IS NULL
    -- Revision 0002 went on without it. Now it would come out of order.
    AND (SELECT true FROM postbus.inbox i
        WHERE agent = s.agent AND tenant = s.tenant AND key = s.key AND ordinal IS NOT NULL AND CASE
        WHEN handled_at <= s.withdrawn_at THEN false
        WHEN EXISTS (SELECT FROM postbus._versioned_step(i.delivery_id, 'postbus.history') OFFSET 0) THEN false
        ELSE (SELECT l.position > s.position AND l.type IN ('postbus.ChatMessage', 'postbus.Turn')
            AND NOT l.topic ^@ 'postbus.hub:' FROM postbus.outbox l WHERE l.message_id = i.message_id) END LIMIT 1) IS NULL;

CREATE OR REPLACE VIEW postbus.questions AS
SELECT task_id, agent AS person, key, prompt, started_at AS asked_at, message_id, wait_id,
    (SELECT tenant FROM postbus.messages m WHERE m.message_id = w.message_id) AS tenant
FROM postbus._open_waits w WHERE question = 'turn' AND NOT is_over;

CREATE OR REPLACE FUNCTION postbus._chat_entry_awaited(p_id uuid, p_prune_dead boolean)
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._chat_histories h
    WHERE said = p_id AND EXISTS (SELECT FROM postbus._mailbox_has_work(h.agent, h.tenant, h.key, p_prune_dead)) LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._chat_stopped_lately(
    p_agent text, p_tenant text, p_key text, p_cutoff timestamptz, p_prune_dead boolean, p_prune_timed_out boolean
) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._chat_stopped_turns WHERE agent = p_agent AND tenant = p_tenant AND key = p_key
        AND (withdrawn_at >= p_cutoff OR EXISTS (SELECT FROM postbus._may_go_on(task_id, p_prune_dead, p_prune_timed_out))));
END $$;

CREATE OR REPLACE FUNCTION postbus._chat_stopped_turn_in_use(
    p_task_id text, p_cutoff timestamptz, p_prune_dead boolean, p_prune_timed_out boolean
) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._chat_stopped_turns t WHERE task_id = p_task_id AND (
        EXISTS (SELECT FROM postbus._mailbox_in_use(t.agent, t.tenant, t.key, p_cutoff, p_prune_dead))
        OR postbus._chat_stopped_lately(t.agent, t.tenant, t.key, p_cutoff, p_prune_dead, p_prune_timed_out)) LIMIT 1
$$;

CREATE OR REPLACE FUNCTION postbus._chat_entry_in_use(
    p_id uuid, p_tenant text, p_conversation text, p_cutoff timestamptz, p_prune_dead boolean, p_prune_timed_out boolean
) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true WHERE (
        SELECT said_at >= p_cutoff OR EXISTS (SELECT FROM postbus._may_go_on(task_id, p_prune_dead, p_prune_timed_out))
        FROM postbus._chat_entries WHERE conversation = p_conversation AND tenant = p_tenant
        ORDER BY position DESC LIMIT 1
    ) OR EXISTS (SELECT FROM postbus._chat_entry_awaited(p_id, p_prune_dead))
    OR (SELECT true FROM postbus._chat_histories WHERE said = p_id
        AND postbus._chat_stopped_lately(agent, tenant, key, p_cutoff, p_prune_dead, p_prune_timed_out) LIMIT 1)
$$;

DROP FUNCTION postbus._is_head(bigint,text,text,timestamp with time zone);

DROP FUNCTION postbus._finish_plain(text,bigint[],bigint[]);

DROP FUNCTION postbus._publish_plain_many(text,text,text[],text[],text[]);

DROP FUNCTION postbus._publish_plain(text,text,text,text,text);

DROP FUNCTION postbus._plain(text,text,text,text,text);

DROP FUNCTION postbus._relay_one(postbus._message,boolean);

DROP FUNCTION postbus._mirror_team_step();

DROP FUNCTION postbus._end_autogen_job();

DROP PROCEDURE postbus._hear(uuid,text,text,boolean,text);

DROP PROCEDURE postbus._say(uuid,text,text,text,text,text,text);

DROP VIEW postbus._spoken;

DROP FUNCTION postbus._clear_chunks(double precision);

DROP FUNCTION postbus._write_chunks(bigint[],bigint[],text[],text[],bigint);

DROP FUNCTION postbus._report_stalls();

DROP FUNCTION postbus._withdraw_ended();

DROP FUNCTION postbus._room(text,timestamp with time zone);

DROP FUNCTION postbus._set_back(postbus._deliveries,text,double precision,text,text);

DROP FUNCTION postbus._bury(postbus._deliveries,text);

DROP FUNCTION postbus._settle(postbus._steps);

DROP FUNCTION postbus._can_settle(postbus._steps);

DROP FUNCTION postbus._signals_for(postbus._steps);

DROP FUNCTION postbus._withdraw_task(text);

DROP FUNCTION postbus._charge(text[],text[],integer[],bigint[],numeric[]);

DROP FUNCTION postbus._withdraw(bigint[],text);

DROP FUNCTION postbus._recall(text[]);

DROP FUNCTION postbus._announce(bigint[]);

DROP FUNCTION postbus._wake_heads(text[],text[]);

DROP FUNCTION postbus._parked(integer);

DROP FUNCTION postbus._line(text,text);

DROP FUNCTION postbus._head(text,text,timestamp with time zone);

DROP FUNCTION postbus.start(text,jsonb,text,text,text);

DROP FUNCTION postbus.publish(text,jsonb,text,text,text,text);

DROP FUNCTION postbus.start(text,json,text,text,text);

DROP FUNCTION postbus.publish(text,json,text,text,text,text);

DROP FUNCTION postbus.start(text,text,text,text,text);

DROP FUNCTION postbus.publish(text,text,text,text,text,text);

DROP FUNCTION postbus._publish_one(text,text,text,text,text,text);

DROP FUNCTION postbus._open_tasks(postbus._message[],timestamp with time zone);

DROP FUNCTION postbus._is_echo(text,text,text,text,text,text,text,text);

DROP FUNCTION postbus._mailbox(text,text);

SELECT set_config('role', current_setting('postbus.migrating_role'), true);
-- The workers of the last revision lose their claims, at no cost in attempts, and so can commit nothing more.
SELECT postbus._remove_worker(name, NULL) FROM postbus._workers;
