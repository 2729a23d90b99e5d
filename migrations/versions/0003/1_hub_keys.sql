-- A hub with no key and no task had the key 'default'. One that is open keeps it until it is left.
ALTER TABLE postbus._chat_hubs ADD last_call text;
UPDATE postbus._chat_hubs SET last_call = '' WHERE key = 'default' AND task_id IS NULL;
