"""The schema's source as statements, and a database's schema as comparable definitions."""

import re
from pathlib import Path
from typing import NamedTuple

import psycopg

from tests.support import ROOT

# Constraints, and the indexes and sequences that belong to a table, are known by their table: renaming a table
# leaves their names as they were.
_DEFINITIONS = """
WITH relations AS (SELECT * FROM pg_class WHERE relnamespace = 'postbus'::regnamespace AND relname !~ '^alembic'),
columns AS (
    SELECT attrelid, string_agg(concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull, attidentity,
        attgenerated, attcollation::regcollation, pg_get_expr(adbin, adrelid), attacl), ', ' ORDER BY attnum) AS columns
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid IN (SELECT oid FROM relations) AND attnum > 0 AND NOT attisdropped GROUP BY attrelid
)
SELECT oid, CASE prokind WHEN 'p' THEN 'PROCEDURE' ELSE 'FUNCTION' END, proname, oid::regprocedure::text,
    concat_ws(' ', pg_get_function_arguments(oid), pg_get_function_result(oid)),
    concat_ws(' ', pg_get_functiondef(oid), array(SELECT unnest(proacl)::text ORDER BY 1))
FROM pg_proc WHERE pronamespace = 'postbus'::regnamespace
UNION ALL
SELECT oid, CASE relkind WHEN 'r' THEN 'TABLE' WHEN 'v' THEN 'VIEW' WHEN 'c' THEN 'TYPE' WHEN 'S' THEN 'SEQUENCE'
    ELSE 'INDEX' END, relname, oid::regclass::text,
    concat(pg_get_indexdef(oid), CASE relkind WHEN 'c' THEN columns END),
    concat_ws(' ', relpersistence, reloptions, columns, pg_get_viewdef(oid),
        array(SELECT unnest(relacl)::text ORDER BY 1),
        array(SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = r.oid AND contype <> 'n' ORDER BY 1))
FROM relations r LEFT JOIN columns ON attrelid = r.oid
WHERE relkind = 'c'
    OR NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = r.oid AND deptype = 'i')
UNION ALL
SELECT oid, 'TRIGGER', tgname, format('%I ON %s', tgname, tgrelid::regclass), pg_get_triggerdef(oid), tgenabled::text
FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM relations) AND NOT tgisinternal
UNION ALL
SELECT oid, 'GRANTS', '', defaclobjtype::text, '', array(SELECT unnest(defaclacl)::text ORDER BY 1)::text
FROM pg_default_acl WHERE defaclnamespace = 'postbus'::regnamespace
ORDER BY 1
"""
_CREATE = re.compile(r"CREATE (?:UNLOGGED |UNIQUE )?(\w+) (?:postbus\.)?(\w+)")


class Definition(NamedTuple):
    kind: str
    name: str
    shape: str  # what CREATE OR REPLACE cannot change
    rest: str


class Statement(NamedTuple):
    kind: str
    name: str
    text: str


def definitions(connection: psycopg.Connection) -> dict[str, Definition]:
    """In the order of creation, each under the words that follow DROP."""
    rows = connection.execute(_DEFINITIONS)
    return {f"{kind} {address}": Definition(kind, name, shape, rest) for _, kind, name, address, shape, rest in rows}


def differing(first: dict[str, Definition], second: dict[str, Definition]) -> list[str]:
    return [address for address in first | second if first.get(address) != second.get(address)]


def source_files() -> list[Path]:
    folder = ROOT / "bus/_sql"
    listed = re.findall(r"(?m)^\\ir (.+)", (folder / "schema.sql").read_text("utf-8"))
    return [folder / name for name in listed] + sorted(ROOT.glob("agents/*/schema.sql"))


def source_statements() -> list[Statement]:
    """A statement begins with CREATE at the start of a line. The comments between statements are left out."""
    statements = []
    for file in source_files():
        for text in re.split(r"(?m)^(?=CREATE )", re.sub(r"(?m)^--.*\n", "", file.read_text("utf-8"))):
            if text := text.strip():
                made = _CREATE.match(text)
                assert made, f"{file} may hold only CREATE statements, and has: {text[:60]}"
                statements.append(Statement(made[1], made[2], text))
    return statements


def create_from_source(connection: psycopg.Connection) -> None:
    connection.execute("CREATE SCHEMA postbus; SET check_function_bodies = false")
    for statement in source_statements():
        connection.execute(statement.text.encode())
