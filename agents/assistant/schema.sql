-- Assistants: the tool calls that wait for a person, and what assistants remember.

-- The approvals among `waits` that are about a tool call.
CREATE VIEW postbus.approvals AS
SELECT task_id, name AS signal, agent, details ->> 'tool' AS tool, details -> 'arguments' AS arguments, asked_at, wait_id,
    (SELECT tenant FROM postbus.messages m WHERE m.message_id = calls.message_id) AS tenant
FROM (
    SELECT wait_id, task_id, message_id, name, agent, postbus._jsonb(details) AS details, started_at AS asked_at
    FROM postbus._open_waits WHERE question = 'approval' AND name ^@ 'approve:' AND NOT is_over
) calls;

-- Memories outlive tasks. People may insert, update and delete them.
CREATE TABLE postbus.memories (
    memory text COLLATE "C" NOT NULL CHECK (octet_length(memory) <= 2000),
    text text NOT NULL CHECK (length(text) BETWEEN 1 AND 10000),
    created_at timestamptz NOT NULL DEFAULT now(),
    words tsvector GENERATED ALWAYS AS (to_tsvector('english', text)) STORED,
    digest bytea GENERATED ALWAYS AS (sha256(decode(replace(text, '\', '\\'), 'escape'))) STORED,
    key text COLLATE "C" NOT NULL DEFAULT '',       -- empty in a memory that has a name of its own
    tenant text COLLATE "C" NOT NULL DEFAULT '' CHECK (octet_length(tenant) <= 200),    -- empty for none
    PRIMARY KEY (memory, tenant, key, digest)
);
CREATE INDEX memories_by_tenant ON postbus.memories (tenant) WHERE tenant <> '';
CREATE INDEX memories_by_word ON postbus.memories USING gin (words);
