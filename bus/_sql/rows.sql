-- The rows that cross between Python and Postgres. _model/rows.py has their twins, with the fields in the same order.

CREATE TYPE postbus._message AS (
    message_id text, task_id text, topic text, key text, type text, payload text,
    recipient text, delay float8, priority smallint,
    sender text, sender_key text, caused_by text, depth integer, after_timeout boolean, wants_reply boolean,
    task_settings text,                     -- JSON: the deadline, budget and idle outcome of the task that it starts
    trace text, dropped text
);

-- A payload or state past 4 kB is left out and fetched after the commit. A frozen client that has not
-- read its answer would otherwise keep the transaction, and its locks, open.
CREATE TYPE postbus._claimed AS (
    id bigint, token bigint, mailbox integer, agent text, key text, type text, message_id text, task_id text,
    attempts integer, runs integer, crashes smallint, priority smallint, wants_reply boolean, after_timeout boolean,
    topic text, message_key text, sender text, depth integer, payload text,
    ordinal bigint, state text, state_is_large boolean, run_at timestamptz, trace text
);

CREATE TYPE postbus._finished AS (
    id bigint, token bigint, mailbox integer,
    ordinal bigint, state text,                -- a null state is unchanged
    messages postbus._message[], reply text, reply_type text,
    outcome text, result text,              -- completed with a result, or failed with a reason; for idle:, see hosting.sql
    tokens bigint, cost numeric, reply_dropped text
);

-- kind: retry, dead, crash, wait, drop (by an intervention), or release (handed back, at no cost)
CREATE TYPE postbus._unfinished AS (
    id bigint, token bigint, mailbox integer, kind text, delay float8, error text, traceback text,
    tokens bigint, cost numeric
);

CREATE TYPE postbus._step_write AS (
    delivery_id bigint, token bigint, name text, kind text, status text, result text,
    elapsed float8,                         -- how long the step ran
    awaits text, timeout float8, messages postbus._message[], tokens bigint, cost numeric
);

CREATE TYPE postbus._step_state AS (
    token bigint, name text, status text, result text, result_type text, error text, awaits text,
    remaining float8                        -- seconds until a wait's wake_at
);

CREATE TYPE postbus._commit_notes AS (
    next_in float8, refused bigint[], waits postbus._step_state[], paused text[],
    swept_at timestamptz                    -- when it claimed, if it passed over no row that it could have had
);

-- The columns of _claimed. The last row of a turn has notes and nothing else.
CREATE TYPE postbus._turn_row AS (
    id bigint, token bigint, mailbox integer, agent text, key text, type text, message_id text, task_id text,
    attempts integer, runs integer, crashes smallint, priority smallint, wants_reply boolean, after_timeout boolean,
    topic text, message_key text, sender text, depth integer, payload text,
    ordinal bigint, state text, state_is_large boolean, run_at timestamptz, trace text,
    notes postbus._commit_notes
);
