"""Give the schema an editable source and plain names, and refuse the code of other revisions."""

from pathlib import Path

from postbus.migrations import run_sql_folder

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    run_sql_folder(Path(__file__).with_name(revision))
