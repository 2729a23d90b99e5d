-- What the dashboard and the metrics read about the bus as a whole. None of it costs a message anything.

-- Running workers of both kinds, each with {agent: [type, ...]}.
CREATE VIEW postbus._live_workers AS
SELECT name AS worker, handles FROM postbus._workers WHERE name IN (SELECT worker FROM postbus.workers)
UNION ALL
SELECT name, handles FROM postbus._live_http_workers;

-- The status of every task with no outcome, as `tasks` gives it. That view asks task by task, which suits a few of
-- them; this one takes one pass over the deliveries. It must follow `pending` and _open_status. A full join is never
-- a nested loop, which statistics from before a large fan-out would choose.
CREATE VIEW postbus._open_task_statuses AS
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

-- The deliveries that are due and not running. Each half reads a partial index, and so skips the long waits.
CREATE VIEW postbus._backlog AS
SELECT agent, type, run_at, task_id, tenant FROM postbus._deliveries
WHERE state IN ('ready', 'waiting') AND run_at <= (SELECT statement_timestamp() + postbus._skipped())
UNION ALL
SELECT agent, type, run_at, task_id, tenant FROM postbus._deliveries
WHERE state = 'parked' AND mailbox IS NOT NULL AND NOT held;

-- The part of the backlog that no live worker has a handler for. OFFSET 0 has the workers asked once for each group.
CREATE VIEW postbus._unserved AS
SELECT * FROM (SELECT agent, type, count(*), min(run_at) AS since FROM postbus._backlog GROUP BY agent, type OFFSET 0) b
WHERE NOT EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles -> b.agent ?| ARRAY[b.type, '*']);

-- Each agent that is declared or has deliveries, with its limits, its unfinished deliveries and its live workers.
CREATE VIEW postbus._agent_counts AS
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

-- A reading every ten seconds, kept for a week. The three totals are the tables' identity counters, which
-- take no scan to read and outlast pruning. They also count duplicates, and writes that were rolled back.
CREATE TABLE postbus._samples (
    at timestamptz PRIMARY KEY,
    published bigint NOT NULL,
    handled bigint NOT NULL,
    failed bigint NOT NULL,
    backlog bigint NOT NULL,
    oldest_wait float8 NOT NULL             -- seconds
);

-- The reading of this moment. It runs as its owner, since a role that may insert into a table may not read its
-- identity counter.
CREATE FUNCTION postbus._reading() RETURNS postbus._samples LANGUAGE sql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
    SELECT postbus._clock(),
        (SELECT last_value * is_called::integer FROM postbus.outbox_position_seq),
        (SELECT last_value * is_called::integer FROM postbus.inbox_position_seq),
        (SELECT last_value * is_called::integer FROM postbus._failures_id_seq),
        count(*), greatest(extract(epoch FROM postbus._clock() - min(run_at)), 0)::float8
    FROM postbus._backlog
$$;

-- Stores a sample. Any number of processes may call it: the first in each period takes the reading.
CREATE FUNCTION postbus._record_sample() RETURNS void LANGUAGE plpgsql AS $$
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

-- Outcomes are counted in sequences, which take no lock, cost no scan, and outlast pruning and replay.
CREATE SEQUENCE postbus._ended_completed;
CREATE SEQUENCE postbus._ended_failed;
CREATE SEQUENCE postbus._ended_cancelled;
CREATE SEQUENCE postbus._ended_timed_out;

-- Counts a task's outcome. It runs as its owner, so that whoever may end a task needs no right to the sequences.
CREATE FUNCTION postbus._count_outcome() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM nextval('postbus._ended_' || NEW.outcome);
    RETURN NULL;
END $$;
CREATE TRIGGER count_outcome AFTER UPDATE OF outcome ON postbus._tasks
    FOR EACH ROW WHEN (OLD.outcome IS NULL AND NEW.outcome IS NOT NULL) EXECUTE FUNCTION postbus._count_outcome();
