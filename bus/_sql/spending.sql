-- What handlers spend. A commit stores each charge as a row, and adds it to its task and that task's ancestors.

-- What one run has spent since its last write, and whose run it is.
CREATE TYPE postbus._bill AS (
    tenant text, task_id text, agent text, key text, started_at timestamptz,
    charges text                            -- JSON: a list of the Charge of _model/rows.py
);

-- Prices and stores the charges, and returns their rows for _charge. Call it before locking a task's row, as _set_price
-- locks those while it holds the prices. It is strict, so a commit with no charges pays for no call.
CREATE FUNCTION postbus._store_charges(p_bills postbus._bill[]) RETURNS postbus._usage[] LANGUAGE plpgsql STRICT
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

-- Adds messages and stored charges to what tasks and their ancestors have spent. Returns those of the tasks that a
-- budget now pauses.
CREATE FUNCTION postbus._charge(p_task_ids text[], p_messages integer[], p_spent postbus._usage[]) RETURNS text[]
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
