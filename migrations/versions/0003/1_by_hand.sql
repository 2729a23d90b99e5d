-- Changes to tables and their rows, which `make revision` cannot derive from the source.

-- A tick of revision 0002 must wait here, before its statement has found its function, if it is to get the remedy.
LOCK postbus._schedules;

ALTER TABLE postbus._workers RENAME recalls TO rechecks;
ALTER TABLE postbus._deliveries RENAME aftermath TO after_end;
ALTER TABLE postbus.outbox RENAME aftermath TO after_end;
ALTER TABLE postbus.inbox RENAME turn TO ordinal;
ALTER TABLE postbus._states RENAME turn TO ordinal;

-- These types are altered and not made anew, as the prepared statements of running processes know them by OID.
ALTER TYPE postbus._done RENAME ATTRIBUTE turn TO ordinal;
ALTER TYPE postbus._done RENAME TO _finished;
ALTER TYPE postbus._undone RENAME TO _unfinished;

-- Renamed, not made anew, as views and a column's default use it.
ALTER FUNCTION postbus._now RENAME TO _clock;

ALTER TABLE postbus._subscriptions RENAME TO _subscribers;
ALTER TABLE postbus._retention RENAME TO _prune_progress;
ALTER TABLE postbus._said RENAME TO _chat_entries;
ALTER TABLE postbus._heard RENAME TO _chat_histories;
ALTER TABLE postbus._hubs RENAME TO _chat_hubs;

CREATE TABLE postbus._chat_hub_calls (
    position bigint GENERATED ALWAYS AS IDENTITY,
    seen integer,
    is_beside boolean NOT NULL,
    timed_out boolean NOT NULL DEFAULT false,
    session text COLLATE "C",
    id text COLLATE "C",
    task_id text COLLATE "C",
    message_id text COLLATE "C",
    subject text NOT NULL,
    digest text NOT NULL,
    version text NOT NULL,
    follows text COLLATE "C",
    site text NOT NULL,
    PRIMARY KEY (session, id)
);

-- A trigger ended AutoGen's jobs, with the reply to their first message. Those that are open, or that a replay can
-- reopen, get that ending as their idle outcome.
ALTER TABLE postbus._tasks ADD idle_outcome text, ADD idle_result text;
UPDATE postbus._tasks t SET (idle_outcome, idle_result) = (
    SELECT CASE WHEN reply -> 'error' IS NULL THEN 'completed' ELSE 'failed' END,
        coalesce(reply -> 'error' ->> 'summary', (reply -> 'value')::text)
    FROM postbus._jsonb((SELECT min(reply) FROM postbus.inbox WHERE message_id = 'postbus.start:' || t.task_id)) reply)
WHERE (outcome IS NULL OR outcome IN ('failed', 'timed_out')) AND EXISTS (
    SELECT FROM postbus.outbox WHERE message_id = 'postbus.start:' || t.task_id AND left(payload, 12) = '{"$autogen":');

-- A mailbox's queue goes by its messages' positions, no longer by its rows' ids.
DROP INDEX postbus.deliveries_in_line;
ALTER TABLE postbus._deliveries ADD place bigint;
UPDATE postbus._deliveries d
SET place = coalesce((SELECT position FROM postbus.outbox WHERE message_id = d.message_id), 0);
ALTER TABLE postbus._deliveries ALTER place SET NOT NULL;

-- What is unchecked now counts as having missed every subscription.
ALTER TABLE postbus._agents ADD routing_version bigint GENERATED ALWAYS AS IDENTITY;
ALTER TABLE postbus._unrouted ADD routing_version bigint NOT NULL DEFAULT 0,
    SET (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000);

ALTER TABLE postbus._steps ADD seen integer, ADD version text, ADD follows text COLLATE "C", ADD fork text,
    ADD within text COLLATE "C", ADD subject text, ADD digest text, ADD site text, ADD raised text,
    ADD excused boolean NOT NULL DEFAULT false;
ALTER TYPE postbus._step_write ADD ATTRIBUTE seen integer, ADD ATTRIBUTE version text, ADD ATTRIBUTE follows text,
    ADD ATTRIBUTE fork text, ADD ATTRIBUTE within text, ADD ATTRIBUTE subject text, ADD ATTRIBUTE digest text,
    ADD ATTRIBUTE site text, ADD ATTRIBUTE raised text, ADD ATTRIBUTE error text;
ALTER TYPE postbus._step_state ADD ATTRIBUTE due_at timestamptz;

-- Who wrote the payloads that are already stored is not known, so they count as untyped.
ALTER TABLE postbus.outbox ADD untyped boolean NOT NULL DEFAULT true;

ALTER TABLE postbus._chunks ADD restarts integer NOT NULL DEFAULT 0;

-- Whether a state that has handled messages since was imported is not known.
ALTER TABLE postbus._states ADD imported boolean;
ALTER TABLE postbus._states ALTER imported SET DEFAULT false;

UPDATE postbus._task_log SET detail = json_strip_nulls(json_build_object('note', detail))::text;
ALTER TABLE postbus._task_log DROP CONSTRAINT _task_log_pkey, ADD PRIMARY KEY (id), ADD actor text;
ALTER TABLE postbus._task_log ALTER task_id DROP NOT NULL;

CREATE TYPE postbus._question AS (prompt text, details text, schema text, kind text);
ALTER TYPE postbus._step_write ADD ATTRIBUTE question postbus._question, ADD ATTRIBUTE signal_id text;
ALTER TYPE postbus._step_state ADD ATTRIBUTE actor text;
ALTER TABLE postbus._steps ADD prompt text, ADD details text, ADD schema text, ADD question text, ADD actor text;
ALTER TABLE postbus._signals ADD actor text, ADD wait_id text COLLATE "C", ADD prompt text, ADD details text,
    ADD set_aside text;

-- A request for approval was a step with the name of its signal, which no run comes to any more. A person's prompt
-- was a step too. Their open waits become questions, and keep the signals that were sent to them.
UPDATE postbus._steps SET excused = true
WHERE kind = 'step' AND name ~ '^approve:.*:[0-9a-f]{12}$' AND postbus._jsonb(result) ?& '{tool,arguments}';
UPDATE postbus._steps w SET question = 'approval', details = r.result,
    prompt = format('Call the tool %s?', postbus._jsonb(r.result) ->> 'tool'),
    schema = '{"$defs": {"Decision": {"additionalProperties": false, "properties": {"approved": {"title": "Approved", "type": "boolean"}, "reason": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": null, "title": "Reason"}}, "required": ["approved"], "title": "Decision", "type": "object"}}, "anyOf": [{"type": "boolean"}, {"$ref": "#/$defs/Decision"}]}'
FROM postbus._steps r
WHERE w.kind = 'signal' AND w.status = 'waiting' AND (r.delivery_id, r.name) = (w.delivery_id, w.awaits) AND r.excused;
UPDATE postbus._steps w SET question = 'turn', prompt = postbus._jsonb(p.result) #>> '{}',
    schema = '{"$defs": {"JsonValue": {}, "Turn": {"additionalProperties": false, "properties": {"text": {"default": "", "title": "Text", "type": "string"}, "data": {"$ref": "#/$defs/JsonValue", "default": null}, "handoff": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": null, "title": "Handoff"}}, "title": "Turn", "type": "object"}}, "anyOf": [{"type": "string"}, {"$ref": "#/$defs/Turn"}]}'
FROM postbus._steps p
WHERE w.kind = 'signal' AND w.status = 'waiting' AND w.awaits = w.agent
    AND (p.delivery_id, p.name) = (w.delivery_id, 'postbus.question');
UPDATE postbus._signals g SET wait_id = w.delivery_id || '-'
    || left(encode(sha256(int8send(w.position) || timestamptz_send(w.started_at)), 'hex'), 10)
FROM postbus._steps w WHERE w.question IS NOT NULL AND (g.task_id, g.name) = (w.task_id, w.awaits) AND g.taken_at IS NULL;
