-- The planner settings of 0001/13_plans.sql. The other new functions run under those of their callers.
DO $$
DECLARE
    v_name text;
BEGIN
    FOREACH v_name IN ARRAY ARRAY[
        '_relay', '_publish_plain', '_publish_plain_many', '_finish', '_finish_plain', '_take_turn'
    ] LOOP
        EXECUTE format('ALTER FUNCTION postbus.%I SET plan_cache_mode = force_generic_plan SET enable_seqscan = off '
            'SET enable_bitmapscan = off SET jit = off', v_name);
    END LOOP;
END $$;
