-- Who may use the HTTP server. Both tables hold only hashes of random secrets, so reading them lets nobody in.

-- The named tokens. Only the schema's owner writes here: see grant_access.
CREATE TABLE postbus._tokens (
    name text COLLATE "C" PRIMARY KEY,
    digest bytea NOT NULL UNIQUE,
    access text NOT NULL CHECK (access IN ('read', 'write')),
    created_at timestamptz NOT NULL DEFAULT postbus._clock(),
    created_by text NOT NULL,
    tenant text COLLATE "C"                 -- the only one that it reaches; null reaches all
);

-- The browsers that are signed in. A row names no token: the cookie does, and counts only while that token does.
CREATE TABLE postbus._browser_sessions (
    digest bytea PRIMARY KEY,
    expires_at timestamptz NOT NULL         -- by the real clock, like the cookie's own expiry
);
