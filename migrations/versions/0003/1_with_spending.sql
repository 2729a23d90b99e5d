-- Spending. What is stored so far belongs to no tenant, and its keys and steps are not known.
ALTER TABLE postbus._usage ADD tenant text COLLATE "C" NOT NULL DEFAULT '', ADD key text COLLATE "C",
    ADD step text COLLATE "C", ADD answered_as text COLLATE "C";
