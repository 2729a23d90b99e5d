-- name: finish_plain
SELECT postbus._finish_plain($1, $2, $3);
