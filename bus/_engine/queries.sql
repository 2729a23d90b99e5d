-- name: publish_in_transaction
-- $1 is a JSON array of rows, since the caller's driver may not know composite types.
SELECT postbus._relay_batch(array(
    SELECT m FROM json_populate_recordset(CAST(NULL AS postbus._message), CAST(CAST($1 AS text) AS json)) m), true)
    IS NULL AS value;
