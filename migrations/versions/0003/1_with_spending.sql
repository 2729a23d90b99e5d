-- Spending. What is stored so far belongs to no tenant.
ALTER TABLE postbus._usage ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
