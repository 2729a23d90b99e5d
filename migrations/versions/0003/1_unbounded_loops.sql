ALTER TABLE postbus._tasks ADD loop_found text, ADD may_loop boolean NOT NULL DEFAULT false;

CREATE TABLE postbus._loop_cursor (
    is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    position bigint NOT NULL
) WITH (fillfactor = 30, vacuum_truncate = false);

CREATE TABLE postbus._loop_samples (
    root_id text COLLATE "C" PRIMARY KEY,
    newest bigint NOT NULL,
    positions bigint[] NOT NULL,
    wanted integer NOT NULL DEFAULT 125
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);
CREATE INDEX loop_samples_by_age ON postbus._loop_samples (newest);
