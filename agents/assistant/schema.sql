-- Assistants: the tool calls that wait for a person, and what assistants remember.

-- A request for approval is a step with the name of the signal that answers it.
CREATE VIEW postbus.approvals AS
SELECT w.task_id, w.signal, w.agent, r.result ->> 'tool' AS tool, r.result -> 'arguments' AS arguments,
    r.finished_at AS asked_at
FROM postbus._signal_waits w CROSS JOIN LATERAL (
    SELECT result, finished_at FROM postbus._delivery_steps
    WHERE delivery_id = w.delivery_id AND name = w.signal AND kind = 'step' OFFSET 0
) r WHERE w.signal LIKE 'approve:%' AND NOT w.has_signal;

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
