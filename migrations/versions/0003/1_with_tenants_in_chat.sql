-- The memories, conversations and hubs that are stored so far belong to no tenant.
ALTER TABLE postbus.memories ADD tenant text COLLATE "C" NOT NULL DEFAULT '' CHECK (octet_length(tenant) <= 200),
    DROP CONSTRAINT memories_pkey, ADD PRIMARY KEY (memory, tenant, key, digest);

ALTER TABLE postbus._chat_entries ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    DROP CONSTRAINT _said_conversation_position_key, ADD UNIQUE (conversation, tenant, position);

ALTER TABLE postbus._chat_histories ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    DROP CONSTRAINT _heard_pkey, ADD PRIMARY KEY (agent, tenant, key, seq);

ALTER TABLE postbus._chat_hubs ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    DROP CONSTRAINT _hubs_pkey, ADD PRIMARY KEY (tenant, key, name);
CREATE UNIQUE INDEX hubs_without_key ON postbus._chat_hubs (tenant, name) WHERE last_call IS NOT NULL;

ALTER TABLE postbus._chat_hub_calls ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
