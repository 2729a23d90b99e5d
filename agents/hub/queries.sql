-- name: open_hub
INSERT INTO postbus._chat_hubs AS old (tenant, key, name, task_id, session, auto_broadcast, members)
VALUES ($1, $2, $3, $4, $5, $6, '{}')
ON CONFLICT (tenant, key, name) DO UPDATE SET session = old.session RETURNING task_id, session;

-- name: open_hub_without_key
-- Takes up the open hub of that name, or else opens one with the new key $2.
INSERT INTO postbus._chat_hubs AS old (tenant, key, name, session, auto_broadcast, members, last_call)
VALUES ($1, $2, $3, $4, $5, '{}', '')
ON CONFLICT (tenant, name) WHERE last_call IS NOT NULL DO UPDATE SET session = old.session
RETURNING key, session, last_call;

-- name: is_open_from_old_version
-- Version 0.1.0 gave a hub in a handler the key 'default'. It may be that of the message $2 if it began after $2,
-- whose handler now runs again.
SELECT FROM postbus._chat_hubs h WHERE tenant = '' AND key = 'default' AND name = $1 AND last_call IS NOT NULL
    AND (SELECT min(published_at) FROM postbus.outbox
        WHERE message_id > 'postbus.hub:' || h.session || ':' AND message_id < 'postbus.hub:' || h.session || ':~')
    > (SELECT published_at FROM postbus.outbox WHERE message_id = $2);

-- name: tenant_of_task
SELECT coalesce(tenant, '') AS tenant FROM postbus.tasks WHERE task_id = $1;

-- name: find_hub
SELECT members, $4 = ANY (changes) AS was_changed FROM postbus._chat_hubs WHERE tenant = $1 AND key = $2 AND name = $3;

-- name: change_hub
-- Adds $5 and removes $6, once for each call $4. The lock waits for replies that have read the members to commit.
WITH alone AS (SELECT pg_advisory_xact_lock(hashtext('postbus.hubs'), hashtext($1::text || $2::text)))
UPDATE postbus._chat_hubs SET changes = changes || $4::text, auto_broadcast = coalesce($7, auto_broadcast),
    members = array(SELECT member FROM unnest(members || $5::text[]) WITH ORDINALITY m (member, n)
        WHERE member <> ALL ($6::text[]) GROUP BY member ORDER BY min(n))
FROM alone WHERE tenant = $1 AND key = $2 AND name = $3 AND $4 <> ALL (changes);

-- name: close_hub
WITH alone AS (SELECT pg_advisory_xact_lock(hashtext('postbus.hubs'), hashtext($1::text || $2::text))),
closed AS (DELETE FROM postbus._chat_hubs USING alone WHERE tenant = $1 AND key = $2 AND name = $3 RETURNING session)
DELETE FROM postbus._chat_hub_calls
WHERE session = (SELECT session FROM closed) AND task_id IS NULL AND message_id IS NULL;

-- name: subscribers
SELECT agent FROM postbus.subscriptions WHERE topic = $1;

-- name: transcript
-- With $2, the calls of a block with no key, it has only what came of those, or before the first of any other block.
SELECT body FROM postbus._chat_texts WHERE conversation = $1 AND tenant = $4 AND (
    $2::text[] IS NULL OR message_id = ANY ($2) OR position < ALL (
        SELECT min(position) FROM postbus._chat_entries
        WHERE conversation = $1 AND tenant = $4 AND message_id ^@ $3 AND message_id <> ALL ($2) HAVING count(*) > 0))
ORDER BY position;

-- name: stored_calls
SELECT id, subject, digest, version, follows, site, is_beside, seen, timed_out FROM postbus._chat_hub_calls
WHERE session = $1 ORDER BY position;

-- name: old_calls
-- The asks and broadcasts of version 0.1.0, whose ids begin with $2 and go on with a digest and a number.
SELECT message_id, recipient FROM postbus.outbox m
WHERE message_id > $2 AND message_id < $2 || '~' AND split_part(message_id, ':', 5) = ''
    AND NOT EXISTS (SELECT FROM postbus._chat_hub_calls WHERE session = $1 AND id = m.message_id)
ORDER BY position;

-- name: store_call
-- Stores the call $6, and how the calls $13 ended. Returns a row instead if the block $16 found the last call $17 as
-- it entered, and another block has stored one since. The hub's row is locked, so no call outlasts its erasure.
WITH turn AS (
    UPDATE postbus._chat_hubs SET last_call = $16::text || $6::text
    WHERE session = $1 AND tenant = $18 AND key = $2 AND name = $3 AND $17::text IS NOT NULL
        AND (last_call = $17 OR starts_with(last_call, $16))
    RETURNING session
), hub AS (
    SELECT session FROM turn
    UNION ALL SELECT * FROM (SELECT session FROM postbus._chat_hubs
        WHERE session = $1 AND tenant = $18 AND key = $2 AND name = $3 AND $17 IS NULL FOR KEY SHARE) with_key
), ended AS (
    UPDATE postbus._chat_hub_calls c SET seen = e.seen, timed_out = e.timed_out
    FROM hub, unnest($13::text[], $14::integer[], $15::boolean[]) e (id, seen, timed_out)
    WHERE c.session = $1 AND c.id = e.id
), stored AS (
    INSERT INTO postbus._chat_hub_calls (
        session, task_id, message_id, id, subject, digest, version, follows, site, is_beside, tenant)
    SELECT session, $4, $5, $6, $7, $8, $9, $10, $11, $12, $18 FROM hub
    ON CONFLICT DO NOTHING
)
SELECT FROM postbus._chat_hubs
WHERE session = $1 AND tenant = $18 AND key = $2 AND name = $3 AND NOT EXISTS (SELECT FROM hub);
