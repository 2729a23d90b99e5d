"""Alembic revisions of the `postbus` schema. Nothing here is public.

A revision keeps its SQL in a folder of its own number. Once released, neither ever changes.
"""

from pathlib import Path

from alembic import command, context, op
from alembic.config import Config
from sqlalchemy import Connection


def run_sql_folder(folder: Path) -> None:
    for file in sorted(folder.glob("*.sql")):
        # asyncpg takes one statement a call, so a DO block carries the whole file.
        block = f"DO $file$ BEGIN EXECUTE $sql$\n{file.read_text('utf-8')}$sql$; END $file$"
        if context.is_offline_mode():
            op.get_context().impl.static_output(block + ";")
        else:
            op.get_bind().exec_driver_sql(block)


def upgrade(connection: Connection) -> None:
    """Bring the schema to the newest revision, in the connection's transaction."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")
