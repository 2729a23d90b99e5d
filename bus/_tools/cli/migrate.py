"""`postbus migrate`."""

from postbus._tools.cli.options import DsnOption, JsonOption, resolve_dsn
from postbus._tools.cli.output import print_json, say


def migrate(dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """Create or upgrade the schema. Safe to run again.

    Stop the processes of an earlier version first: an upgraded schema refuses them.
    """
    import asyncio

    from postbus._db import schema
    from postbus._db.dsn import Dsn

    target = Dsn.resolve(resolve_dsn(dsn))
    before, after = asyncio.run(schema.migrate(target))
    if as_json:
        print_json({"before": before, "after": after})
    elif before == after:
        say(f"The schema at {target.place} is up to date, at revision {after}.")
    else:
        say(f"{'Upgraded' if before else 'Created'} the schema at {target.place}, now at revision {after}.")
