-- Which of the calls that are already counted had no price is not known.
CREATE TABLE postbus._prices (
    model text COLLATE "C" PRIMARY KEY,
    input numeric NOT NULL,
    output numeric NOT NULL,
    set_at timestamptz NOT NULL
);
ALTER TABLE postbus._usage ALTER cost DROP NOT NULL, ADD model text COLLATE "C", ADD input_tokens bigint,
    ADD output_tokens bigint;
ALTER TABLE postbus._tasks ADD unpriced_model text COLLATE "C";
ALTER TYPE postbus._finished DROP ATTRIBUTE tokens, DROP ATTRIBUTE cost, ADD ATTRIBUTE charges text;
ALTER TYPE postbus._unfinished DROP ATTRIBUTE tokens, DROP ATTRIBUTE cost, ADD ATTRIBUTE charges text;
ALTER TYPE postbus._step_write DROP ATTRIBUTE tokens, DROP ATTRIBUTE cost, ADD ATTRIBUTE charges text;
