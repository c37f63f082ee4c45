"""The architecture rules that import-linter cannot express."""

import ast
import re

from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "etlcraft_dagster"
MIGRATION_SQL = "\n".join(
    path.read_text(encoding="utf-8") for path in PACKAGE_DIRECTORY.glob("audit/migrations/*/*.sql")
)
AUDIT_TABLES = {"AUD_FORMAT", *re.findall(r"\bAUD_\w+", MIGRATION_SQL)}
AUDIT_REFERENCE = re.compile(rf"\baudit\.|\b(?:{'|'.join(AUDIT_TABLES)})\b", re.IGNORECASE)
# etl-craft's own Engine DB has a table with the same name as the warehouse's ledger.
FOREIGN_REFERENCES = {("importers/etl_craft/reader.py", "AUD_BUSINESS_RULES_RESULTS")}


def find_audit_references(path):
    """Return the references to audit tables in the string literals of the module `path`, ignoring docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    literals = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return {match for literal in literals if isinstance(literal, str) for match in AUDIT_REFERENCE.findall(literal)}


def test_only_audit_package_names_audit_tables():
    references = {
        (path.relative_to(PACKAGE_DIRECTORY).as_posix(), reference)
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for reference in find_audit_references(path)
    }
    assert ("audit/migration.py", "AUD_FORMAT") in references
    assert sorted(item for item in references - FOREIGN_REFERENCES if not item[0].startswith("audit/")) == []
