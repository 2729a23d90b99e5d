-- What model calls cost, by the prices that people state.

-- The stated prices, for a million tokens.
CREATE VIEW postbus.prices AS
SELECT model, input, output, set_at FROM postbus._prices;

-- What a call costs at that price.
CREATE FUNCTION postbus._cost_at(p postbus._prices, p_input_tokens bigint, p_output_tokens bigint) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT trim_scale((p.input * p_input_tokens + p.output * p_output_tokens) * 0.000001) $$;

-- What these model calls cost. One with no price and no cost of its own is put on record, for _charge to find.
CREATE FUNCTION postbus._price_calls(p_task_id text, p_agent text, p_calls text) RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE
    v_cost numeric;
BEGIN
    -- set_price waits for this, and so finds every call that did not see its price.
    PERFORM pg_advisory_xact_lock_shared(hashtext('postbus.prices'), 0);
    WITH calls AS (
        SELECT c.model, input_tokens, output_tokens,
            coalesce(
                postbus._cost_at(a, input_tokens, output_tokens), postbus._cost_at(p, input_tokens, output_tokens), c.cost
            ) AS cost
        FROM json_to_recordset(p_calls::json)
            c (model text, input_tokens bigint, output_tokens bigint, cost numeric, answered_as text)
        LEFT JOIN postbus._prices p ON p.model = c.model
        LEFT JOIN postbus._prices a ON a.model = c.answered_as
    ), unpriced AS (
        INSERT INTO postbus._usage (at, task_id, agent, tokens, cost, unpriced_model, input_tokens, output_tokens)
        SELECT postbus._clock(), p_task_id, p_agent, 0, 0, model, input_tokens, output_tokens
        FROM calls WHERE cost IS NULL
    )
    SELECT coalesce(sum(cost), 0) INTO v_cost FROM calls;
    RETURN v_cost;
END $$;

-- The cost in a _finished, _unfinished or _step_write, with that of its model calls. Call it once for each.
CREATE FUNCTION postbus._whole_cost(p_task_id text, p_agent text, p_cost numeric, p_calls text) RETURNS numeric
LANGUAGE sql AS $$
    SELECT CASE WHEN p_calls IS NULL THEN p_cost ELSE p_cost + postbus._price_calls(p_task_id, p_agent, p_calls) END
$$;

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
            UPDATE postbus._usage SET cost = postbus._cost_at(p, input_tokens, output_tokens), unpriced_model = NULL
            WHERE unpriced_model = p_model RETURNING task_id, cost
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
