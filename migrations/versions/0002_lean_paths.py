"""Give ordinary publishes, commits and claims shorter paths. No table changes."""

from pathlib import Path

from postbus.migrations import run_sql_folder

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_sql_folder(Path(__file__).with_name(revision))
