-- Assistants: the tool calls that wait for a person, and what assistants remember.

-- A request for approval is a step with the name of the signal that answers it.
CREATE VIEW postbus.approvals AS
SELECT w.task_id, w.awaits AS signal, w.agent, r.request ->> 'tool' AS tool, r.request -> 'arguments' AS arguments,
    r.finished_at AS asked_at
FROM postbus._steps w
JOIN postbus._deliveries d ON d.id = w.delivery_id AND d.state <> 'dead'
CROSS JOIN LATERAL (
    SELECT postbus._jsonb(result) AS request, finished_at FROM postbus._steps
    WHERE delivery_id = w.delivery_id AND name = w.awaits AND kind = 'step' OFFSET 0
) r
WHERE w.status = 'waiting' AND w.awaits LIKE 'approve:%' AND w.kind = 'signal'
    AND NOT EXISTS (SELECT FROM postbus._signals_for(w));

-- Memories outlive tasks. People may insert, update and delete them.
CREATE TABLE postbus.memories (
    memory text COLLATE "C" NOT NULL CHECK (octet_length(memory) <= 2000),
    text text NOT NULL CHECK (length(text) BETWEEN 1 AND 10000),
    created_at timestamptz NOT NULL DEFAULT now(),
    words tsvector GENERATED ALWAYS AS (to_tsvector('english', text)) STORED,
    digest bytea GENERATED ALWAYS AS (sha256(decode(replace(text, '\', '\\'), 'escape'))) STORED,
    PRIMARY KEY (memory, digest)
);
CREATE INDEX memories_by_word ON postbus.memories USING gin (words);
