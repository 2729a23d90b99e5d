-- The rows that cross between Python and Postgres. _model/rows.py has their twins, with the fields in the same order.

-- A message on its way to the outbox.
CREATE TYPE postbus._outgoing AS (
    message_id text, task_id text, topic text, key text, type text, payload text,
    recipient text, delay float8, priority smallint,
    sender text, sender_key text, caused_by text, depth integer, after_end boolean, wants_reply boolean,
    settings text,                          -- JSON, for what is rare: whether it is untyped or was checked by
                                            -- interventions, its origin, and the deadline, budget, parent and idle
                                            -- outcome of the task that it starts
    trace text, dropped text,
    tenant text                             -- null takes that of its task or its cause
);

-- A run whose handler returned, with all that commits with it.
CREATE TYPE postbus._finished AS (
    id bigint, token bigint, mailbox integer,
    ordinal bigint, state text,             -- a null state is unchanged
    messages postbus._outgoing[], reply text, reply_type text,
    outcome text, result text,              -- completed with a result, failed with a reason, or idle: (hosting.sql)
    reply_dropped text,
    charges text                            -- JSON, or null if it spent nothing: see spending.sql
);

-- A run that ended otherwise. Its kind is retry, dead, crash, wait, drop (by an intervention), stop (its task is halted),
-- or release (handed back, at no cost).
CREATE TYPE postbus._unfinished AS (
    id bigint, token bigint, mailbox integer, kind text, delay float8, error text, traceback text,
    charges text,
    in_clean_up boolean,                    -- the run knew of its task's halt, so a failure is that of its clean-up
    has_clean_up boolean                    -- for a dead letter: see _deliveries
);

-- What a person is shown of a wait, and may answer. A step that is unsafe to repeat has the schema of its result.
CREATE TYPE postbus._question AS (
    prompt text,
    details text,                           -- JSON
    schema text,                            -- a JSON schema
    kind text                               -- approval or turn, which take no queued signal; else null
);

-- A step, flush, wait or undo message to store.
CREATE TYPE postbus._step_write AS (
    delivery_id bigint, token bigint, name text, kind text, status text, result text,
    elapsed float8,                         -- how long the step ran
    awaits text, timeout float8, messages postbus._outgoing[],
    seen integer,                           -- a wait takes its outcome with this number, and only looks without one
    version text, follows text, fork text, within text, subject text, digest text, site text, raised text, error text,
    question postbus._question,
    -- A wait with a type takes no signal unseen. It names the one that it has checked, or '', and `error` says why
    -- that one does not fit. The answer to the write then has the next signal as its result.
    signal_id text,
    charges text,
    members text                            -- JSON: what a join is for, in its first write
);

-- How a wait stands, in answer to its _step_write.
CREATE TYPE postbus._step_state AS (
    token bigint, name text, status text, result text, result_type text, error text, awaits text,
    remaining float8,                       -- seconds until a wait's wake_at
    due_at timestamptz,                     -- when the outcome came, of a wait that has yet to take it
    actor text
);

-- What a worker learns from an exchange, beside its claims.
CREATE TYPE postbus._commit_notes AS (
    next_in float8, refused bigint[], waits postbus._step_state[], paused text[],
    swept_at timestamptz,                   -- when the claim was made, if it passed over no row that it could have had
    halted bigint[],                        -- the tokens of runs that must stop: see _store_steps
    turns text                              -- JSON, if tenants took turns: where the next claim goes on
);

-- A claimed delivery. A payload or state past 4 kB is left out and fetched after the commit. A frozen client that has
-- not read its answer would otherwise keep the transaction, and its locks, open.
CREATE TYPE postbus._claimed AS (
    id bigint, token bigint, mailbox integer, agent text, key text, type text, message_id text, task_id text,
    attempts integer, runs integer, crashes smallint, priority smallint, wants_reply boolean, after_end boolean,
    topic text, message_key text, sender text, depth integer, payload text,
    ordinal bigint, state text, state_is_large boolean, run_at timestamptz, trace text, untyped boolean,
    unchecked text, stopping boolean, tenant text,
    notes postbus._commit_notes             -- only in the last row of an exchange, which has nothing else
);
