-- Unless a comment or the statement says otherwise, $1 is the ids of the deliveries.

-- name: lock_mailboxes
SELECT postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY ($1)));

-- name: withdraw
SELECT postbus._withdraw_deliveries($1, $2);

-- name: describe_messages
SELECT task_id, type, postbus._shortened(payload) FROM postbus.outbox WHERE message_id = ANY ($1) ORDER BY position;

-- name: with_stored_steps
-- The agents of those of the deliveries $1 that have any, each with its task if a cancel could still stop that.
SELECT DISTINCT s.agent, (SELECT task_id FROM postbus._tasks t WHERE t.task_id = s.task_id AND halt IS NULL)
FROM postbus._steps s WHERE delivery_id = ANY ($1) AND kind IN ('step', 'ask') ORDER BY 1, 2;
