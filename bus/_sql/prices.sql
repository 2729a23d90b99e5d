-- What model calls cost, by the prices that people state.

-- The stated prices, for a million tokens.
CREATE VIEW postbus.prices AS
SELECT model, input, output, set_at FROM postbus._prices;

-- What a call costs at that price.
CREATE FUNCTION postbus._cost_at(p postbus._prices, p_input_tokens bigint, p_output_tokens bigint) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT trim_scale((p.input * p_input_tokens + p.output * p_output_tokens) * 0.000001) $$;

-- One of the models whose calls in these tasks have no price.
CREATE FUNCTION postbus._unpriced_model(p_task_ids text[]) RETURNS text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT min(model) FROM postbus._usage WHERE task_id = ANY (p_task_ids) AND cost IS NULL);
END $$;

-- States a price for a million tokens, and charges the calls that had none. Returns how many tasks go on.
CREATE FUNCTION postbus._set_price(p_model text, p_input numeric, p_output numeric) RETURNS integer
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
