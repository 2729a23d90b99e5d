-- Which of the calls that are already counted had no price is not known.
CREATE TABLE postbus._prices (
    model text COLLATE "C" PRIMARY KEY,
    input numeric NOT NULL,
    output numeric NOT NULL,
    set_at timestamptz NOT NULL
);
ALTER TABLE postbus._usage ADD unpriced_model text COLLATE "C", ADD input_tokens bigint, ADD output_tokens bigint;
CREATE INDEX usage_unpriced ON postbus._usage (task_id, unpriced_model) WHERE unpriced_model IS NOT NULL;
ALTER TABLE postbus._tasks ADD unpriced_model text COLLATE "C";
ALTER TYPE postbus._finished ADD ATTRIBUTE calls text;
ALTER TYPE postbus._unfinished ADD ATTRIBUTE calls text;
ALTER TYPE postbus._step_write ADD ATTRIBUTE calls text;
