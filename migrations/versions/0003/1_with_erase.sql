-- A record with no task names its tenant, so that an erase finds it.
ALTER TABLE postbus._task_log ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
