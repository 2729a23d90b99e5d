-- Conversations. What is said stays where the bus put it, in a message or a reply, and so in the form that
-- interventions gave it. These tables only put it in order, and say who has heard it.

-- Each thing said, in its conversation's order.
CREATE TABLE postbus._chat_entries (
    id uuid PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    said_at timestamptz NOT NULL,
    position integer NOT NULL,              -- within the conversation, from 1
    conversation text COLLATE "C" NOT NULL,
    task_id text COLLATE "C",
    message_id text COLLATE "C",
    replier text COLLATE "C",               -- with replier_key: the entry is the reply to that message
    replier_key text COLLATE "C",
    body text,                              -- only where the bus does not hold this exact JSON
    tenant text COLLATE "C" NOT NULL DEFAULT '',
    UNIQUE (conversation, tenant, position)
);
CREATE INDEX said_by_tenant ON postbus._chat_entries (tenant) WHERE tenant <> '';
CREATE INDEX said_by_task ON postbus._chat_entries (task_id, seq) WHERE task_id IS NOT NULL;
CREATE INDEX said_without_task ON postbus._chat_entries (message_id, said_at) WHERE task_id IS NULL;

-- The history of each participant instance. A row has its entry's tenant, and goes with that entry.
CREATE TABLE postbus._chat_histories (
    said uuid NOT NULL REFERENCES postbus._chat_entries ON DELETE CASCADE,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    own boolean NOT NULL,
    agent text COLLATE "C",
    key text COLLATE "C",
    body text,                              -- only where the message was rewritten for this recipient
    tenant text COLLATE "C" NOT NULL DEFAULT '',
    PRIMARY KEY (agent, tenant, key, seq)
);
CREATE INDEX heard_by_said ON postbus._chat_histories (said);

-- The open hubs. Participants read their members when they reply.
CREATE TABLE postbus._chat_hubs (
    key text COLLATE "C",
    name text COLLATE "C",
    session text NOT NULL,                  -- part of the hub's message ids, which a program that starts again repeats
    auto_broadcast boolean NOT NULL,
    task_id text COLLATE "C",
    members text[] NOT NULL,
    changes text[] NOT NULL DEFAULT '{}',   -- the changes made, so that a program that starts again repeats none
    last_call text,                         -- only if it was given no key or task: the block that stored it, and its id
    tenant text COLLATE "C" NOT NULL DEFAULT '',
    PRIMARY KEY (tenant, key, name)
);
-- A program that starts again finds such a hub, and so its key, by name.
CREATE UNIQUE INDEX hubs_without_key ON postbus._chat_hubs (tenant, name) WHERE last_call IS NOT NULL;
CREATE INDEX hubs_by_task ON postbus._chat_hubs (task_id) WHERE task_id IS NOT NULL;

-- The calls of hubs. Those with a task or a message outlast their hub, and are pruned with that.
CREATE TABLE postbus._chat_hub_calls (
    position bigint GENERATED ALWAYS AS IDENTITY,
    seen integer,                           -- orders the outcomes as the program saw them
    is_beside boolean NOT NULL,             -- made in another asyncio task than the block's
    timed_out boolean NOT NULL DEFAULT false,
    session text COLLATE "C",
    id text COLLATE "C",
    task_id text COLLATE "C",
    message_id text COLLATE "C",            -- of the handler that entered the hub
    subject text NOT NULL,
    digest text NOT NULL,                   -- of the fields that were set in its message
    version text NOT NULL,                  -- of the code that made it
    follows text COLLATE "C",               -- the call before it in its asyncio task
    site text NOT NULL,                     -- where the code entered the hub, and made it
    tenant text COLLATE "C" NOT NULL DEFAULT '',
    PRIMARY KEY (session, id)
);
CREATE INDEX hub_calls_by_tenant ON postbus._chat_hub_calls (tenant) WHERE tenant <> '';
CREATE INDEX hub_calls_by_task ON postbus._chat_hub_calls (task_id) WHERE task_id IS NOT NULL;
CREATE INDEX hub_calls_by_message ON postbus._chat_hub_calls (message_id) WHERE message_id IS NOT NULL;

-- As hub_topic in _protocol.py. A hub's members are subscribed to it, also after the hub's program has died.
CREATE FUNCTION postbus._chat_hub_topic(tenant text, key text, name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT 'postbus.hub:' || left(encode(sha256(
        CASE tenant WHEN '' THEN ''::bytea ELSE convert_to(tenant, 'UTF8') || decode('00', 'hex') END
        || convert_to(key, 'UTF8')), 'hex'), 16) || '/' || name
$$;

-- The entries with their JSON. Leaves out what the bus does not hold: a pruned message, a dropped reply.
CREATE VIEW postbus._chat_texts AS
SELECT s.id, s.seq, s.said_at, s.position, s.conversation, s.task_id, s.message_id, b.body, s.tenant
FROM postbus._chat_entries s CROSS JOIN LATERAL (
    SELECT CASE
        WHEN s.body IS NOT NULL THEN s.body
        WHEN s.replier IS NULL THEN (SELECT payload FROM postbus.outbox WHERE message_id = s.message_id)
        ELSE (SELECT reply FROM postbus.inbox
            WHERE message_id = s.message_id AND agent = s.replier AND key = s.replier_key AND reply_type <> '*')
    END AS body OFFSET 0
) b WHERE b.body IS NOT NULL;

-- Every conversation, without thinking and notes.
CREATE VIEW postbus.transcripts AS
SELECT task_id, conversation, position, coalesce(j ->> 'speaker', 'user') AS speaker,
    coalesce(j ->> 'text', '') AS text, nullif(j -> 'data', 'null') AS data, j ->> 'handoff' AS handoff,
    CASE jsonb_typeof(j -> 'tokens') WHEN 'number' THEN (j -> 'tokens')::bigint ELSE 0 END AS tokens, said_at,
    (j -> 'truncated' = 'true') IS TRUE AS truncated, nullif(tenant, '') AS tenant
FROM postbus._chat_texts, postbus._jsonb(body) j;

-- Appends to a conversation, once for each id. p_body is the JSON as the handler has it; null takes the bus's.
-- A procedure, because `postbus rebuild` skips a CALL that writes, and refuses a SELECT that does.
CREATE PROCEDURE postbus._chat_append(
    p_id uuid, p_tenant text, p_conversation text, p_task_id text, p_message_id text, p_replier text,
    p_replier_key text, p_body text
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('postbus.conversation'), hashtext(p_tenant || p_conversation));
    INSERT INTO postbus._chat_entries (
        id, said_at, position, conversation, task_id, message_id, replier, replier_key, body, tenant)
    SELECT p_id, postbus._clock(), coalesce(max(position), 0) + 1, p_conversation, p_task_id, p_message_id, p_replier,
        p_replier_key, CASE WHEN NOT EXISTS (
            SELECT FROM postbus.outbox WHERE message_id = p_message_id
                AND CASE WHEN p_replier IS NULL THEN payload = p_body ELSE wants_reply END
        ) THEN p_body END, p_tenant
    FROM (SELECT position FROM postbus._chat_entries WHERE conversation = p_conversation AND tenant = p_tenant
        ORDER BY position DESC LIMIT 1) latest
    ON CONFLICT (id) DO NOTHING;
END $$;

-- Adds an entry to an instance's history, once. p_body is kept only if it differs from what was said.
CREATE PROCEDURE postbus._chat_add_to_history(
    p_said uuid, p_agent text, p_tenant text, p_key text, p_own boolean, p_body text
) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postbus._chat_histories (said, agent, tenant, key, own, body)
    SELECT id, p_agent, p_tenant, p_key, p_own, CASE WHEN p_body IS NOT NULL
        THEN nullif(p_body, (SELECT body FROM postbus._chat_texts WHERE id = p_said)) END
    FROM postbus._chat_entries WHERE id = p_said AND tenant || '' = p_tenant AND NOT EXISTS (
        SELECT FROM postbus._chat_histories WHERE said = p_said AND agent || '' = p_agent AND key = p_key);
END $$;

-- The messages to a participant, and the first of a team's task, that a halt took away and that no later turn has
-- added to a history. It may list other messages of theirs, which the handler's code tells apart. A dead letter stays
-- out, as it may be what the model refused.
CREATE VIEW postbus._chat_stopped_turns AS
SELECT agent, tenant, key, task_id, message_id, withdrawn_at, position, due_at FROM postbus._stopped_deliveries s
WHERE (type = 'postbus.ChatMessage' OR NOT type ^@ 'postbus.') AND NOT topic ^@ 'postbus.hub:'
    AND 'postbus.Turn' = ANY (agent_types)
    AND ('postbus.Begin' <> ALL (agent_types) OR message_id = 'postbus.start:' || task_id)
    AND (SELECT true FROM postbus._chat_histories WHERE agent || '' = s.agent AND said = ANY (array(
        SELECT id FROM postbus._chat_entries WHERE task_id = s.task_id AND message_id = s.message_id)) LIMIT 1) IS NULL
    -- Revision 0002 went on without it. Now it would come out of order.
    AND (SELECT true FROM postbus.inbox i
        WHERE agent = s.agent AND tenant = s.tenant AND key = s.key AND ordinal IS NOT NULL AND CASE
        WHEN handled_at <= s.withdrawn_at THEN false
        WHEN EXISTS (SELECT FROM postbus._versioned_step(i.delivery_id, 'postbus.history') OFFSET 0) THEN false
        ELSE (SELECT l.position > s.position AND l.type IN ('postbus.ChatMessage', 'postbus.Turn')
            AND NOT l.topic ^@ 'postbus.hub:' FROM postbus.outbox l WHERE l.message_id = i.message_id) END LIMIT 1) IS NULL;

-- The turns of people among `waits`.
CREATE VIEW postbus.questions AS
SELECT task_id, agent AS person, key, prompt, started_at AS asked_at, message_id, wait_id,
    (SELECT tenant FROM postbus.messages m WHERE m.message_id = w.message_id) AS tenant
FROM postbus._open_waits w WHERE question = 'turn' AND NOT is_over;

-- The rules of pruning for conversations, in the form of those in bus/_sql/pruning.sql.

-- The entry is in the history of a participant that has work. A turn joins its conversation only once it ends.
CREATE FUNCTION postbus._chat_entry_awaited(p_id uuid, p_prune_dead boolean)
RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._chat_histories h
    WHERE said = p_id AND EXISTS (SELECT FROM postbus._mailbox_has_work(h.agent, h.tenant, h.key, p_prune_dead)) LIMIT 1
$$;

-- The instance has a stopped turn that is recent, or belongs to a task that may go on.
CREATE FUNCTION postbus._chat_stopped_lately(
    p_agent text, p_tenant text, p_key text, p_cutoff timestamptz, p_prune_dead boolean, p_prune_timed_out boolean
) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM postbus._chat_stopped_turns WHERE agent = p_agent AND tenant = p_tenant AND key = p_key
        AND (withdrawn_at >= p_cutoff OR EXISTS (SELECT FROM postbus._may_go_on(task_id, p_prune_dead, p_prune_timed_out))));
END $$;

-- The task has a stopped turn, which the next turn of a conversation that is in use will add to its history.
CREATE FUNCTION postbus._chat_stopped_turn_in_use(
    p_task_id text, p_cutoff timestamptz, p_prune_dead boolean, p_prune_timed_out boolean
) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true FROM postbus._chat_stopped_turns t WHERE task_id = p_task_id AND (
        EXISTS (SELECT FROM postbus._mailbox_in_use(t.agent, t.tenant, t.key, p_cutoff, p_prune_dead))
        OR postbus._chat_stopped_lately(t.agent, t.tenant, t.key, p_cutoff, p_prune_dead, p_prune_timed_out)) LIMIT 1
$$;

-- The entry is awaited, or its conversation's last entry or stopped turn is recent or belongs to a task that may go on.
CREATE FUNCTION postbus._chat_entry_in_use(
    p_id uuid, p_tenant text, p_conversation text, p_cutoff timestamptz, p_prune_dead boolean, p_prune_timed_out boolean
) RETURNS SETOF boolean LANGUAGE sql STABLE AS $$
    SELECT true WHERE (
        SELECT said_at >= p_cutoff OR EXISTS (SELECT FROM postbus._may_go_on(task_id, p_prune_dead, p_prune_timed_out))
        FROM postbus._chat_entries WHERE conversation = p_conversation AND tenant = p_tenant
        ORDER BY position DESC LIMIT 1
    ) OR EXISTS (SELECT FROM postbus._chat_entry_awaited(p_id, p_prune_dead))
    OR (SELECT true FROM postbus._chat_histories WHERE said = p_id
        AND postbus._chat_stopped_lately(agent, tenant, key, p_cutoff, p_prune_dead, p_prune_timed_out) LIMIT 1)
$$;
