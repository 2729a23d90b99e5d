"""The program and the query of docs/tenants.md, read from the page, do what it says."""

import re
import runpy

from postbus import Bus
from tests.support import ROOT, running
from tests.support.jobs import Go, job


async def test_the_report_is_its_customers_and_the_query_sums_one_tenant(dsn, sql, tmp_path):
    program, text = tmp_path / "tenants_page.py", (ROOT / "docs/tenants.md").read_text()
    program.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    page = runpy.run_path(program)

    async def spend(ctx):
        ctx.spend(tokens=5, cost=1)

    async with running(Bus(dsn, agents=[page["Writer"], job(spend)], version="1")) as bus:
        assert await page["order"](bus, "acme") == "Sales, for acme"
        for tenant in ("acme", "other"):
            await bus.ask(Go(), to="Job", tenant=tenant)
    (query,) = re.findall(r"```sql\n(.*?)```", text, re.DOTALL)
    assert [row[1:] for row in await sql.rows(query)] == [(5, 1)]
