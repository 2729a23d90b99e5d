-- Unless a comment or the statement says otherwise, $1 is the ids of the deliveries.

-- name: lock_keyed_mailboxes
-- Up to $4 per-key mailboxes of the dead letters and of what the time-outs of the tasks $2 withdrew, and with them
-- the mailboxes of the deliveries $3.
SELECT postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY ($3)) || array(
    SELECT DISTINCT postbus._mailbox(agent, tenant, key) FROM (
        SELECT agent, tenant, key FROM postbus._deliveries WHERE id = ANY ($1) AND NOT held
        UNION ALL
        SELECT agent, tenant, w.key FROM postbus._withdrawn w JOIN postbus._tasks USING (task_id)
        WHERE task_id = ANY ($2) AND reason = 'timed_out'
    ) d WHERE agent IN (SELECT name FROM postbus._agents WHERE per = 'key') LIMIT $4));

-- name: overtaken
-- Those of the dead letters, and of what the time-outs of the tasks $2 withdrew, whose per-key mailbox has handled a
-- newer message, or will before it comes to a replay. Newer is later in the queue's order: see _mailbox_head. The
-- bus's own events only tell of what happened, and do not count.
WITH letters AS (
    SELECT d.*, m.due_at, coalesce(m.due_at, d.queued_at) AS since FROM (
        SELECT id, agent, tenant, key, task_id, place, queued_at FROM postbus._deliveries
        WHERE id = ANY ($1) AND NOT held
        UNION ALL
        SELECT delivery_id, agent, tenant, w.key, w.task_id, position, published_at
        FROM postbus._withdrawn w JOIN postbus.outbox USING (message_id)
        WHERE w.task_id = ANY ($2) AND reason = 'timed_out'
    ) d LEFT JOIN LATERAL (SELECT due_at FROM postbus.outbox WHERE position = d.place LIMIT 1) m ON true
    WHERE d.agent IN (SELECT name FROM postbus._agents WHERE per = 'key')
), queues AS MATERIALIZED (
    -- The end of each queue, as far as it is due. Paused rows have no index by mailbox.
    SELECT o.agent, o.tenant, o.key, max(o.place) FILTER (WHERE m.due_at IS NULL) AS place,
        max(m.due_at) AS delayed_at, max(coalesce(m.due_at, o.queued_at)) AS joined_at
    FROM (
        SELECT o.* FROM (SELECT DISTINCT agent, tenant, key FROM letters) d, LATERAL (
            SELECT * FROM postbus._deliveries WHERE agent = d.agent AND tenant = d.tenant AND key = d.key AND held
            UNION ALL SELECT * FROM postbus._deliveries
            WHERE agent = d.agent AND tenant = d.tenant AND key = d.key
                AND mailbox IS NOT NULL AND NOT held AND state IN ('ready', 'parked')
            OFFSET 0) o
        UNION ALL SELECT * FROM postbus._deliveries
        WHERE task_id = ANY (array(SELECT DISTINCT task_id FROM letters)) AND state = 'paused'
    ) o JOIN postbus.outbox m USING (message_id)
    WHERE m.sender IS DISTINCT FROM 'postbus' AND (o.held OR coalesce(o.due_at, '-infinity') <= (SELECT postbus._clock()))
    GROUP BY o.agent, o.tenant, o.key
)
SELECT array(SELECT id FROM letters d LEFT JOIN queues q USING (agent, tenant, key) WHERE CASE
    WHEN d.due_at IS NULL THEN q.place > d.place OR q.delayed_at > d.since ELSE q.joined_at > d.since
END OR (
    -- Goes back through the inbox, until a newer message or the time before this one came.
    SELECT i.handled_at >= d.since FROM postbus.inbox i
    WHERE i.agent = d.agent AND i.tenant = d.tenant AND i.key = d.key AND i.ordinal IS NOT NULL
    AND (i.handled_at < d.since OR coalesce((
        SELECT m.sender IS DISTINCT FROM 'postbus' AND CASE
            -- A corrected payload has a later position than the place that its delivery had.
            WHEN (SELECT delivery_id FROM postbus._withdrawn w
                WHERE (w.message_id, w.agent, w.key) = (m.caused_by, i.agent, i.key)) = i.delivery_id
                THEN i.delivery_id > d.id
            WHEN m.due_at IS NULL AND d.due_at IS NULL THEN m.position > d.place
            ELSE (coalesce(m.due_at, m.published_at), m.position) > (d.since, d.place) END
        FROM postbus.outbox m WHERE m.message_id = i.message_id), i.delivery_id > d.id))
    ORDER BY i.position DESC LIMIT 1
) OR (
    -- The messages that last changed the state are pruned.
    SELECT s.updated_at > d.since AND s.ordinal > coalesce((
        SELECT ordinal FROM postbus.inbox
        WHERE agent = d.agent AND tenant = d.tenant AND key = d.key AND ordinal IS NOT NULL
        ORDER BY position DESC LIMIT 1), 0)
    FROM postbus._states s WHERE s.agent = d.agent AND s.tenant = d.tenant AND s.key = d.key
));

-- name: older_than_imports
-- As overtaken, for those whose instance's state was imported after they came. A held mailbox does not stop an import.
SELECT array(SELECT d.id FROM (
    SELECT id, agent, tenant, key, place, queued_at FROM postbus._deliveries WHERE id = ANY ($1)
    UNION ALL
    SELECT delivery_id, agent, tenant, w.key, position, published_at
    FROM postbus._withdrawn w JOIN postbus.outbox USING (message_id) WHERE w.task_id = ANY ($2) AND reason = 'timed_out'
) d JOIN postbus._states s USING (agent, tenant, key)
WHERE s.imported_at IS NOT NULL
    AND s.imported_at > coalesce((SELECT due_at FROM postbus.outbox WHERE position = d.place LIMIT 1), d.queued_at));
