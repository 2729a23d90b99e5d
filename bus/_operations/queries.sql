-- name: send_signal
SELECT postbus._send_signal($1, $2, $3, $4) AS value;
