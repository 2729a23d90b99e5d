-- name: lock_answers
-- Of two people who answer at once, the second then sees the first one's signal.
SELECT pg_advisory_xact_lock(hashtext('postbus.answer'), hashtext($1::bigint::text));

-- name: signal_if_open
SELECT postbus._send_signal(task_id, awaits, $3, $4) FROM postbus._open_waits WHERE delivery_id = $1 AND name = $2;
