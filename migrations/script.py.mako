"""${message}"""

from pathlib import Path

from postbus.migrations import run_sql_folder

revision = "${up_revision}"
down_revision = "${down_revision}"


def upgrade() -> None:
    run_sql_folder(Path(__file__).with_name(revision))
