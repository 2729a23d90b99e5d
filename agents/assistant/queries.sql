-- name: remember
INSERT INTO postbus.memories (memory, tenant, key, text) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING;

-- name: recall
-- Any of the words of $4 will do: a whole message never matches in full.
SELECT text FROM postbus.memories, CAST(replace(plainto_tsquery('english', $4)::text, ' & ', ' | ') AS tsquery) query
WHERE memory = $1 AND tenant = $2 AND key = $3 AND words @@ query
ORDER BY ts_rank(words, query) DESC, created_at DESC, text LIMIT 5;

-- name: forget
DELETE FROM postbus.memories WHERE memory = $1 AND tenant = $2 AND key = $3 AND text = $4 RETURNING true;
