-- Code for revision 0002 does not check for a newer schema, and its statements mention no revision. It calls one of
-- these names before it writes, so here each gives it the remedy. None of them does any work.
-- Those that it calls in a transaction keep their result types: a driver cannot prepare a statement anew there.

-- Raises the remedy.
CREATE FUNCTION postbus._refuse() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = 'PB003', MESSAGE = 'The Postbus schema was migrated by a later version of Postbus, '
        'and no longer fits this one. Upgrade Postbus here, and start the process again.';
END $$;

-- The row that its publishers send, which must fit for the call to be made.
CREATE TYPE postbus._message AS (
    message_id text, task_id text, topic text, key text, type text, payload text, recipient text, delay float8,
    priority smallint, sender text, sender_key text, caused_by text, depth integer, aftermath boolean,
    wants_reply boolean, task_settings text, trace text, dropped text
);

-- The names of revision 0002.
CREATE FUNCTION postbus._take_turn(text, integer, postbus._step_write[], postbus._finished[], postbus._unfinished[],
    bigint, integer, text[], timestamptz[], bigint[], text[], integer) RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._resync(text, integer, bigint[]) RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._register(jsonb) RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._publish(postbus._message[]) RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._relay(postbus._message[], boolean) RETURNS bigint[] RETURN postbus._refuse()::bigint[];
CREATE FUNCTION postbus._signal(text, text, text, text) RETURNS boolean RETURN postbus._refuse()::boolean;
CREATE FUNCTION postbus._subscribe(text, text, text) RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._end_task(text, text, text, text) RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._mark_commit() RETURNS postbus._commits RETURN postbus._refuse()::postbus._commits;
CREATE FUNCTION postbus._chores_due() RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._take_sample() RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._see_http_worker(text, text, jsonb) RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._extend_lease(bigint, bigint, float8) RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._end_lease(bigint, bigint, postbus._finished[], postbus._unfinished[])
    RETURNS text RETURN postbus._refuse();
CREATE FUNCTION postbus._number_events(text) RETURNS text RETURN postbus._refuse();
CREATE VIEW postbus._subscriptions AS SELECT topic, type, agent, key, created_at FROM postbus._subscribers
WHERE postbus._refuse() IS NULL;
CREATE FUNCTION postbus._now() RETURNS timestamptz RETURN postbus._refuse()::timestamptz;
CREATE FUNCTION postbus._require_primary() RETURNS void LANGUAGE sql AS 'SELECT postbus._refuse()';
CREATE VIEW postbus._hosting AS SELECT * FROM postbus._live_workers WHERE postbus._refuse() IS NULL;
