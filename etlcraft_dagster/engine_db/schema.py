"""The columns that etlcraft uses. `migrations/` creates the tables, with their defaults and checks."""

from functools import partial

import sqlalchemy
from sqlalchemy import BigInteger, Column, DateTime, MetaData, Text

# Names are never quoted, so that plain SQL finds them in any letter case, on PostgreSQL too.
define_column = partial(Column, quote=False)
_define_table = partial(sqlalchemy.Table, quote=False)

RULES = _define_table(
    "CFG_BUSINESS_RULES",
    MetaData(),
    define_column("BUSINESS_RULE_ID", BigInteger, key="id", primary_key=True),
    define_column("BUSINESS_RULE_NAME", Text, key="name"),
    define_column("TASK_ID", BigInteger, key="task_id"),
    define_column("BUSINESS_RULE_SQL", Text, key="sql"),
    define_column("BUSINESS_RULE_TYPE", Text, key="type"),
    define_column("BUSINESS_RULE_KEY_COLUMN", Text, key="key"),
    define_column("TARGET_TABLE", Text, key="target"),
    define_column("SEQUENCE_NUMBER", BigInteger, key="wave"),
    define_column("ACTIVE_FLAG", Text, key="active_flag"),
    define_column("CREATED_BY", Text, key="created_by"),
    define_column("UPDATED_BY", Text, key="updated_by"),
    define_column("UPDATED_DATE", DateTime(timezone=True), key="updated_at"),
    define_column("MIRRORED_FROM", Text, key="mirrored_from"),
)

RUNS = _define_table(
    "AUD_PIPELINES_RUN_LOG",
    MetaData(),
    define_column("PIPELINE_RUN_ID", BigInteger, key="id", primary_key=True),
    define_column("START_DATE", DateTime(timezone=True), key="started_at"),
    define_column("END_DATE", DateTime(timezone=True), key="ended_at"),
    define_column("STATUS", Text, key="status"),
    define_column("RUN_KEY", Text, key="external_key"),
    define_column("TRIGGER_KIND", Text, key="trigger_kind"),
    define_column("OWNER_ID", Text, key="process"),
    define_column("LEASE_EXPIRES_AT", DateTime(timezone=True), key="lease_ends_at"),
    define_column("ETLCRAFT_RUN_KEY", Text, key="run_key"),
    define_column("ACKNOWLEDGED_AT", DateTime(timezone=True), key="acknowledged_at"),
)
