-- The hot table swings between empty and millions of rows faster than statistics follow, and a plan is
-- cached for the life of a connection. So the functions plan once and always go by index. Where a
-- predicate could make a partial index look cheap to read whole, they hide it with "|| ''".
DO $$
DECLARE
    v_function regprocedure;
BEGIN
    FOR v_function IN
        SELECT p.oid FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
        WHERE p.pronamespace = 'postbus'::regnamespace AND l.lanname = 'plpgsql'
            AND p.proname NOT IN (
                '_jsonb', '_checked', '_publish', '_publish_one', 'start', '_lock_mailboxes', '_require_primary')
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET plan_cache_mode = force_generic_plan SET enable_seqscan = off '
            'SET enable_bitmapscan = off SET jit = off', v_function);
    END LOOP;
END $$;
