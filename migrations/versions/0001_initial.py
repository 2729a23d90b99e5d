"""Create the outbox, the inbox, the engine's functions and the views."""

from pathlib import Path

from postbus.migrations import run_sql_folder

revision = "0001"
down_revision = None


def upgrade() -> None:
    run_sql_folder(Path(__file__).with_name(revision))
