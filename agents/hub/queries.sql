-- name: open_hub
INSERT INTO postbus._chat_hubs AS old (key, name, task_id, session, auto_broadcast, members)
VALUES ($1, $2, $3, $4, $5, '{}')
ON CONFLICT (key, name) DO UPDATE SET session = old.session RETURNING task_id, session;

-- name: find_hub
SELECT members, $3 = ANY (changes) AS was_changed FROM postbus._chat_hubs WHERE key = $1 AND name = $2;

-- name: change_hub
-- Adds $4 and removes $5, once for each call $3. The lock waits for replies that have read the members to commit.
WITH alone AS (SELECT pg_advisory_xact_lock(hashtext('postbus.hubs'), hashtext($1)))
UPDATE postbus._chat_hubs SET changes = changes || $3::text, auto_broadcast = coalesce($6, auto_broadcast),
    members = array(SELECT member FROM unnest(members || $4::text[]) WITH ORDINALITY m (member, n)
        WHERE member <> ALL ($5::text[]) GROUP BY member ORDER BY min(n))
FROM alone WHERE key = $1 AND name = $2 AND $3 <> ALL (changes);

-- name: close_hub
WITH alone AS (SELECT pg_advisory_xact_lock(hashtext('postbus.hubs'), hashtext($1)))
DELETE FROM postbus._chat_hubs USING alone WHERE key = $1 AND name = $2;

-- name: subscribers
SELECT agent FROM postbus.subscriptions WHERE topic = $1;

-- name: transcript
SELECT body FROM postbus._chat_texts WHERE conversation = $1 ORDER BY position;
