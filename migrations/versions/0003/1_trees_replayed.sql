-- A step that a replay has run again may have an undo for each run.
ALTER TABLE postbus._undos ADD COLUMN dropped_step json, DROP CONSTRAINT _undos_delivery_id_name_key;
