-- What handlers report with ctx.progress.

-- Stores each task's last value, from the deliveries whose tokens still hold.
CREATE FUNCTION postbus._write_progress(p_ids bigint[], p_tokens bigint[], p_values text[]) RETURNS void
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
