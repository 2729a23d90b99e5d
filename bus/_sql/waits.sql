-- What the schemas in agents/ read of waits and steps, so that they name no private table.

-- The open waits for a signal, but those of dead letters. has_signal: the signal has come, and is not taken yet.
CREATE VIEW postbus._signal_waits AS
SELECT w.task_id, w.message_id, w.agent, w.key, w.awaits AS signal, w.started_at, w.delivery_id,
    w.position, w.name, w.wake_at, EXISTS (SELECT FROM postbus._signals_for(w)) AS has_signal
FROM postbus._steps w JOIN postbus._deliveries d ON d.id = w.delivery_id AND d.state <> 'dead'
WHERE w.status = 'waiting' AND w.kind = 'signal';

-- Finds one step of a waiting handler by its primary key. Through `steps`, that would read all the task's steps.
CREATE VIEW postbus._delivery_steps AS
SELECT delivery_id, name, kind, postbus._jsonb(result) AS result, finished_at FROM postbus._steps;
