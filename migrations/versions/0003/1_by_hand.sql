-- Changes to tables and their rows, which `make revision` cannot derive from the source.

ALTER TABLE postbus._workers RENAME recalls TO rechecks;
ALTER TABLE postbus._deliveries RENAME aftermath TO after_timeout;
ALTER TABLE postbus.outbox RENAME aftermath TO after_timeout;
ALTER TABLE postbus.inbox RENAME turn TO ordinal;
ALTER TABLE postbus._states RENAME turn TO ordinal;
ALTER INDEX postbus.deliveries_in_line RENAME TO deliveries_queued;

ALTER TABLE postbus._subscriptions RENAME TO _subscribers;
ALTER TABLE postbus._retention RENAME TO _prune_progress;
ALTER TABLE postbus._said RENAME TO _chat_entries;
ALTER TABLE postbus._heard RENAME TO _chat_histories;
ALTER TABLE postbus._hubs RENAME TO _chat_hubs;
