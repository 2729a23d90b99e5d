-- name: task_status_and_failures
SELECT (SELECT status FROM postbus.tasks WHERE task_id = $1),
    array(SELECT ROW(message_id, agent, key) FROM postbus.dead_letters WHERE task_id = $1
        UNION ALL SELECT ROW(message_id, agent, key) FROM postbus.withdrawn
        WHERE task_id = $1 AND reason = 'discarded');

-- name: stored_names
SELECT result #>> '{}' AS names FROM postbus.steps WHERE task_id = $1 AND agent = $2 AND name = $3 LIMIT 1;
