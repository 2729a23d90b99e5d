-- name: isolation_level
SHOW transaction_isolation;

-- name: use_read_committed
SET default_transaction_isolation = 'read committed';

-- name: limit_idle_transaction
-- Should this process freeze, its locks must not outlast it.
SET LOCAL idle_in_transaction_session_timeout = '30s';

-- name: record_commit
SELECT * FROM postbus._record_commit();

-- name: transaction_status
-- Only the primary knows whether a transaction is still in progress.
SELECT pg_xact_status($1) FROM postbus._check_primary();

-- name: find_commit
SELECT FROM postbus._commits WHERE marked_at = $1 AND xid = $2;

-- name: skip_jit
-- Compiling a plan would take longer than the reads of a snapshot.
SET LOCAL jit = off;

-- name: ping (any revision)
SELECT;

-- name: begin_user_read
BEGIN READ ONLY; SET LOCAL statement_timeout = '30s';

-- name: begin_user_write
BEGIN; SET LOCAL statement_timeout = '30s';

-- name: has_version_table (any revision)
SELECT to_regclass('postbus.alembic_version') IS NOT NULL;

-- name: revision (any revision)
SELECT version_num FROM postbus.alembic_version;

-- name: server_version_and_encoding (any revision)
SELECT current_setting('server_version_num')::int, current_setting('server_encoding');

-- name: has_workers (any revision)
SELECT EXISTS (SELECT FROM postbus.workers);
