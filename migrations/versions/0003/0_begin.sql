-- Written by `make revision` from the schema's source. Do not edit.

-- Waits for the statements that processes of the last revision have under way, and holds back their next.
DROP VIEW IF EXISTS postbus._revision_0002;
