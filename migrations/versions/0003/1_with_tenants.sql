-- Tenants. What is stored so far belongs to none.
ALTER TABLE postbus.outbox ADD tenant text COLLATE "C" NOT NULL DEFAULT '';

ALTER TABLE postbus.inbox ADD tenant text COLLATE "C" NOT NULL DEFAULT '';

ALTER TABLE postbus._states ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    DROP CONSTRAINT _states_pkey, ADD PRIMARY KEY (agent, tenant, key);

ALTER TABLE postbus._agents ADD tenant_concurrency integer, ADD tenant_rate_count integer,
    ADD tenant_rate_period interval;

ALTER TABLE postbus._deliveries ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    ADD resumes boolean NOT NULL DEFAULT false, ADD lined_up_at timestamptz;
