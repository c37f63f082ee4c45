"""Creates the tables of rules and runs, with etl-craft's columns first."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, CheckConstraint, Column, Date, DateTime, Identity, Integer, Text, func, text

from etlcraft_dagster.engine_db.schema import define_column

revision = "0001"
down_revision = None

_TIMESTAMP = DateTime(timezone=True)
_ACTORS = ("HUMAN", "SCHEDULE", "ORCHESTRATOR", "WORKER", "SYSTEM")
_TRIGGER_KINDS = ("SCHEDULE", "MANUAL", "BACKFILL", "ORCHESTRATOR", "STAND_IN")
_NEW_RUN_KEY = {
    "sqlite": "('manual:' || lower(hex(randomblob(16))))",
    "postgresql": "'manual:' || gen_random_uuid()",
}
# Unlike SQLite, PostgreSQL would later generate an id that was inserted explicitly.
_SKIP_GIVEN_IDS = """
    CREATE OR REPLACE FUNCTION etlcraft_skip_given_id() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    DECLARE
        ids regclass := pg_get_serial_sequence(TG_RELID::regclass::text, TG_ARGV[0]);
        given bigint := to_jsonb(NEW) ->> TG_ARGV[0];
    BEGIN
        IF given > coalesce(pg_sequence_last_value(ids), 0) THEN
            PERFORM setval(ids, given);
        END IF;
        RETURN NEW;
    END $$
"""


def upgrade() -> None:
    _create_table(
        "CFG_BUSINESS_RULES",
        "BUSINESS_RULE_ID",
        define_column("BUSINESS_RULE_NAME", Text, nullable=False),
        define_column("PIPELINE_ID", BigInteger),
        define_column("TASK_ID", BigInteger),
        define_column("BUSINESS_RULE_SQL", Text, nullable=False),
        _define_enum("BUSINESS_RULE_TYPE", "INCOMPLETE", "REJECT", "REPORT", nullable=False, server_default="REJECT"),
        define_column("BUSINESS_RULE_KEY_COLUMN", Text),
        define_column("TARGET_TABLE", Text, nullable=False),
        define_column("SEQUENCE_NUMBER", BigInteger, nullable=False, server_default="1"),
        _define_enum("ACTIVE_FLAG", "Y", "N", nullable=False, server_default="Y"),
        define_column("CREATED_BY", Text),
        define_column("CREATE_DATE", _TIMESTAMP, server_default=func.now()),
        define_column("UPDATED_BY", Text),
        define_column("UPDATED_DATE", _TIMESTAMP),
        define_column("MIRRORED_FROM", Text),
    )
    _create_table(
        "AUD_PIPELINES_RUN_LOG",
        "PIPELINE_RUN_ID",
        define_column("PIPELINE_ID", BigInteger),
        define_column("START_DATE", _TIMESTAMP, nullable=False, server_default=func.now()),
        define_column("END_DATE", _TIMESTAMP),
        _define_enum("STATUS", "QUEUED", "IN-PROGRESS", "SUCCESS", "FAILED", "SKIPPED", "CANCELLED", nullable=False),
        _define_enum("SLA_STATUS", "MET", "BREACHED"),
        define_column("RUN_DATE", Date),
        _define_enum("BACKFILL", "Y", "N", nullable=False, server_default="N"),
        define_column("RUN_KEY", Text, nullable=False, server_default=text(_NEW_RUN_KEY[op.get_bind().dialect.name])),
        _define_enum("TRIGGER_KIND", *_TRIGGER_KINDS, nullable=False, server_default="MANUAL"),
        define_column("OWNER_ID", Text),
        define_column("LEASE_EXPIRES_AT", _TIMESTAMP),
        define_column("OUTPUT_REVISION", Integer, nullable=False, server_default="1"),
        define_column("CONFIG_SHA256", Text),
        define_column("STARTED_BY", Text),
        _define_enum("STARTED_BY_KIND", *_ACTORS),
        define_column("ENDED_BY", Text),
        _define_enum("ENDED_BY_KIND", *_ACTORS),
        _define_enum("REPAIR_PENDING", "Y", "N", nullable=False, server_default="N"),
        define_column("ETLCRAFT_RUN_KEY", Text),
        define_column("ACKNOWLEDGED_AT", _TIMESTAMP),
    )
    op.execute("CREATE INDEX runs_by_key ON AUD_PIPELINES_RUN_LOG (ETLCRAFT_RUN_KEY, ACKNOWLEDGED_AT)")
    op.execute("CREATE INDEX runs_by_status ON AUD_PIPELINES_RUN_LOG (STATUS)")


def _define_enum(name: str, *values: str, **options: Any) -> Column[str]:
    return define_column(name, Text, CheckConstraint(f"{name} IN {values}"), **options)


def _create_table(table: str, key: str, *columns: Column[Any]) -> None:
    identity = define_column(key, BigInteger().with_variant(Integer, "sqlite"), Identity(), primary_key=True)
    op.create_table(table, identity, *columns, quote=False, sqlite_autoincrement=True)
    if op.get_bind().dialect.name == "postgresql":
        op.execute(_SKIP_GIVEN_IDS)
        op.execute(
            f"CREATE TRIGGER skip_given_id BEFORE INSERT ON {table} "
            f"FOR EACH ROW EXECUTE FUNCTION etlcraft_skip_given_id('{key.lower()}')"
        )
