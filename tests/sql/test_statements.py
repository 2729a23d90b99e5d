"""Every statement that Python sends has a name, a use, and a form that Postgres accepts."""

import ast
import re

import asyncpg
import pytest

from postbus._db.statements import REVISION, Statements, guarded
from tests.migrations.catalog import source_files
from tests.support import ROOT

# bus/ also has links to the other folders, which rglob does not follow.
MODULES = [module for folder in ("bus", "agents", "recovery") for module in (ROOT / folder).rglob("*.py")]
FOLDERS = sorted({module.parent for module in MODULES if module.with_name("queries.sql").exists()})
LOOKS_LIKE_SQL = re.compile(r"\s*\(?(SELECT |INSERT INTO |UPDATE \S+ SET |DELETE FROM |WITH \w+ AS |CALL |SET LOCAL )")


def statements_of(folder):
    return vars(Statements(str(folder / "caller.py")))


def in_folder(folder):
    return str(folder.relative_to(ROOT))


@pytest.mark.parametrize("folder", FOLDERS, ids=in_folder)
def test_the_names_in_a_folder_are_those_that_its_modules_use(folder):
    text = "".join(module.read_text("utf-8") for module in folder.glob("*.py"))
    headings = re.findall(r"(?m)^-- name: (\w+)", (folder / "queries.sql").read_text("utf-8"))
    assert sorted(headings) == sorted(set(re.findall(r"(?<![\w.])sql\.(\w+)", text)))


async def test_postgres_accepts_every_statement(sql):
    refused = {}
    for folder in FOLDERS:
        for name, text in statements_of(folder).items():
            numbers = {}
            # SQLAlchemy's sessions take :name parameters.
            text = re.sub(r"(?<![:\w']):([a-z]\w*)", lambda m, n=numbers: f"${n.setdefault(m[1], len(n) + 1)}", text)
            try:
                for part in text.split(";") if "*/ WITH" not in text else [text]:
                    await sql.connection.prepare(part)
            except asyncpg.PostgresError as error:
                if not re.search(r'"chaos[."]', str(error)):  # a trial makes that schema for itself
                    refused[f"{in_folder(folder)}: {name}"] = str(error)
    assert refused == {}


def test_no_statement_is_left_in_python():
    found = [
        f"{module.relative_to(ROOT)}:{node.lineno}"
        for module in MODULES
        for node in ast.walk(ast.parse(module.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and LOOKS_LIKE_SQL.match(node.value)
    ]
    assert [place for place in found if not place.startswith("bus/_tools/cli/demo.py")] == []  # which only prints one


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 1",
        "(SELECT 1) UNION (SELECT 1)",
        "WITH one AS (SELECT 1) SELECT * FROM one",
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION SELECT i FROM n) SELECT * FROM n",
        "INSERT INTO postbus._history_readers VALUES ('Reader') RETURNING 1",
    ],
)
async def test_a_guarded_statement_fails_once_its_revision_is_gone_even_if_it_was_prepared(sql, statement):
    prepared = await sql.connection.prepare(guarded(statement))
    assert await prepared.fetchval() == 1
    await sql.execute(f"DROP VIEW postbus._revision_{REVISION}")
    with pytest.raises(asyncpg.UndefinedTableError, match="_revision_"):
        await prepared.fetchval()


def test_adapters_name_no_private_table_of_the_core():
    core = "".join(file.read_text("utf-8") for file in source_files() if file.parent.name == "_sql")
    private = set(re.findall(r"CREATE (?:UNLOGGED )?TABLE (postbus\._\w+)", core))
    files = [*ROOT.glob("agents/**/*.sql"), *ROOT.glob("agents/**/*.py")]
    named = {(file.name, name) for file in files for name in re.findall(r"postbus\._\w+", file.read_text("utf-8"))}
    assert "postbus._deliveries" in private
    assert {(file, name) for file, name in named if name in private} == set()
