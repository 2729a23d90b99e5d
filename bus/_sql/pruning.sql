-- What pruning needs of the schema.

-- A publisher that adds to an existing task holds no row of it. This lock, shared and so no bar to any worker, is
-- how prune learns of one whose transaction is still open. The buckets bound the locks of a large transaction.
CREATE FUNCTION postbus._prune_bucket(p_task_id text) RETURNS integer LANGUAGE sql IMMUTABLE
AS $$ SELECT hashtext(p_task_id) & 1023 $$;

-- A BEFORE trigger fires even for a row that ON CONFLICT then skips.
CREATE FUNCTION postbus._hold_off_prune() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    IF EXISTS (SELECT FROM postbus._tasks WHERE task_id = NEW.task_id) THEN
        PERFORM pg_advisory_xact_lock_shared(hashtext('postbus.prune'), postbus._prune_bucket(NEW.task_id));
    END IF;
    -- If prune came first, a message opens the task anew, and a signal goes the way of the task's others.
    IF TG_TABLE_NAME = '_signals' THEN
        IF NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = NEW.task_id) THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER hold_off_prune BEFORE INSERT ON postbus._tasks
    FOR EACH ROW EXECUTE FUNCTION postbus._hold_off_prune();
CREATE TRIGGER hold_off_prune BEFORE INSERT ON postbus._signals
    FOR EACH ROW EXECUTE FUNCTION postbus._hold_off_prune();

-- The agents that have called ctx.history. Prune spares the history of their mailboxes that are still in use.
CREATE TABLE postbus._history_readers (agent text COLLATE "C" PRIMARY KEY);

-- One row, by which the sweepers take turns at retention.
CREATE TABLE postbus._prune_progress (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    active_at timestamptz NOT NULL,         -- the last batch of a pass
    finished_at timestamptz NOT NULL        -- the end of the last whole pass
);
