-- The schema's source, in the order in which it is created. The adapters' agents/*/schema.sql follow it.
-- Edit these files, then run `make revision`: see docs/design.md.
--
-- Planner settings. The hot table swings between empty and millions of rows faster than statistics follow, and a
-- plan is cached for the life of a connection. So the functions that read it plan once, and always go by index: each
-- says so in its SET clauses, or runs under those of its callers. Where a predicate could make a partial index look
-- cheap to read whole, a function hides it with || '', and OFFSET 0 keeps a subquery from becoming a join.

\ir basics.sql
\ir tables.sql
\ir rows.sql
\ir tenants.sql
\ir erasing.sql
\ir routing.sql
\ir mailboxes.sql
\ir trees.sql
\ir pauses.sql
\ir spending.sql
\ir tasks.sql
\ir halts.sql
\ir undo.sql
\ir joins.sql
\ir prices.sql
\ir limits.sql
\ir turns.sql
\ir claims.sql
\ir repeats.sql
\ir delivery.sql
\ir sessions.sql
\ir fast_paths.sql
\ir failures.sql
\ir signals.sql
\ir steps.sql
\ir hosting.sql
\ir workers.sql
\ir leases.sql
\ir loops.sql
\ir sweeper.sql
\ir public.sql
\ir live_text.sql
\ir progress.sql
\ir task_events.sql
\ir monitoring.sql
\ir tree_views.sql
\ir recovery.sql
\ir people.sql
\ir pruning.sql
\ir tokens.sql
\ir access.sql
\ir refusals.sql
