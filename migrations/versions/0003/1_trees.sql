-- The tasks that are stored stay independent of each other. One that has ended stays free of its deadline, and of a
-- pause by hand, and has its budget anew.
DROP VIEW postbus._open_tasks;
ALTER TABLE postbus._tasks DROP over_budget;
ALTER TABLE postbus._tasks
    ADD parent_id text COLLATE "C",
    ADD ancestors text[] COLLATE "C",
    ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    ADD deadline_is_over boolean NOT NULL DEFAULT false,
    ADD paused_at timestamptz,
    ADD halt text,
    ADD halted_by text COLLATE "C",
    ADD halts_all boolean NOT NULL DEFAULT false,
    ADD ending text,
    ADD forgiven_messages bigint NOT NULL DEFAULT 0,
    ADD forgiven_tokens bigint NOT NULL DEFAULT 0,
    ADD forgiven_cost numeric NOT NULL DEFAULT 0,
    ADD over_budget boolean GENERATED ALWAYS AS ((
        (halt IS NULL OR spent_messages > forgiven_messages OR spent_tokens > forgiven_tokens
            OR spent_cost > forgiven_cost)
        AND (spent_messages - forgiven_messages > max_messages OR spent_tokens - forgiven_tokens >= max_tokens
            OR spent_cost - forgiven_cost >= max_cost)) IS TRUE
    ) STORED,
    ADD lacks_price boolean GENERATED ALWAYS AS (
        halt IS NULL AND max_cost IS NOT NULL AND unpriced_model IS NOT NULL) STORED;
UPDATE postbus._tasks SET deadline_is_over = deadline IS NOT NULL, paused_by_hand = false,
    halt = CASE WHEN outcome IN ('cancelled', 'timed_out') THEN outcome END,
    halted_by = CASE WHEN outcome IN ('cancelled', 'timed_out') THEN task_id END,
    ending = CASE WHEN withdrawing THEN 'halting' END,
    forgiven_messages = spent_messages, forgiven_tokens = spent_tokens, forgiven_cost = spent_cost
WHERE outcome IN ('cancelled', 'timed_out')
    OR outcome IS NOT NULL AND (deadline IS NOT NULL OR paused_by_hand
        OR num_nonnulls(max_messages, max_tokens, max_cost) > 0);
UPDATE postbus._tasks SET paused_at = postbus._clock() WHERE paused_by_hand OR over_budget;
ALTER TABLE postbus._tasks DROP withdrawing;
ALTER TABLE postbus._deliveries ADD stopping boolean NOT NULL DEFAULT false,
    ADD has_clean_up boolean NOT NULL DEFAULT false;
ALTER TYPE postbus._unfinished ADD ATTRIBUTE in_clean_up boolean, ADD ATTRIBUTE has_clean_up boolean;
ALTER TYPE postbus._step_write ADD ATTRIBUTE members text;

CREATE TABLE postbus._progress (
    task_id text COLLATE "C" PRIMARY KEY REFERENCES postbus._tasks ON DELETE CASCADE,
    at timestamptz NOT NULL,
    value text NOT NULL
) WITH (fillfactor = 70);

CREATE TABLE postbus._undos (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    delivery_id bigint NOT NULL,
    published_at timestamptz,
    task_id text COLLATE "C" NOT NULL REFERENCES postbus._tasks ON DELETE CASCADE,
    name text COLLATE "C" NOT NULL,
    message json NOT NULL,
    UNIQUE (delivery_id, name)
);
CREATE TABLE postbus._joins (
    delivery_id bigint,
    met_at timestamptz,
    at_least integer,
    endings_left integer,
    completions_left integer,
    name text COLLATE "C",
    refusal text,
    task_ids text[] COLLATE "C" NOT NULL,
    PRIMARY KEY (delivery_id, name),
    FOREIGN KEY (delivery_id, name) REFERENCES postbus._steps ON DELETE CASCADE
);

CREATE TABLE postbus._awaited (
    delivery_id bigint,
    name text COLLATE "C",
    task_id text COLLATE "C",
    PRIMARY KEY (delivery_id, name, task_id),
    FOREIGN KEY (delivery_id, name) REFERENCES postbus._joins ON DELETE CASCADE
);
