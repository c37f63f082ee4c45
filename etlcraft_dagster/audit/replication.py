"""`audit.AUD_PUBLISHED`: checksums of the rows that were sent to another database, from which changes are derived."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from etlcraft_dagster.sql.execution import Connection, create_temp_table
from etlcraft_dagster.sql.identifiers import TableName
from etlcraft_dagster.sql.literals import quote_literal

FLAGS_VIEW = TableName("audit", "flags")
FLAG_IDENTITY_COLUMNS = ("target_table", "rule", "key", "flagged_at")

# The columns that `publish_flags` replicates. The primary key is first, and etl-craft's columns are in its order.
LEDGER_TABLES: dict[str, dict[str, type]] = {
    "AUD_BUSINESS_RULES_RUN_LOG": {
        **dict.fromkeys(["BUSINESS_RULE_RUN_ID", "BUSINESS_RULE_ID", "TASK_RUN_ID"], int),
        **dict.fromkeys(["START_DATE", "END_DATE"], datetime),
        "STATUS": str,
        "PIPELINE_RUN_ID": int,
        **dict.fromkeys(["TARGET_TABLE", "BUSINESS_RULE_NAME"], str),
        **dict.fromkeys(["FLAGGED", "CLEARED"], int),
    },
    "AUD_BUSINESS_RULES_RESULTS": {
        **dict.fromkeys(["BUSINESS_RULE_RESULT_ID", "BUSINESS_RULE_RUN_ID", "BUSINESS_RULE_ID"], int),
        **dict.fromkeys(["BUSINESS_RULE_KEY", "TARGET_TABLE", "STATUS", "ACTIVE_FLAG"], str),
        **dict.fromkeys(["START_DATE", "END_DATE"], datetime),
        **dict.fromkeys(["BUSINESS_RULE_NAME", "CLEARED_REASON"], str),
    },
}

_TABLE = "audit.AUD_PUBLISHED"

type Checksums = Mapping[int, int]
"""By partition id, the sum of its rows' checksums modulo 2^63."""


@dataclass(frozen=True)
class TrackedRows:
    """A `relation`, and SQL expressions on its row `t`. Rows with equal `partition_id` and `id` are sent together."""

    relation: str
    checksum: str
    partition_id: str = "0"
    id: str = "0"
    locator: str = "NULL"
    """The list of strings that is returned when the rows must be deleted."""

    def read_checksums(self, connection: Connection) -> Checksums:
        """Return the current checksums of the partitions of `relation`."""
        query = f"SELECT ({self.partition_id})::BIGINT, {_build_sum(self.checksum)} FROM {self.relation} t GROUP BY 1"
        return dict(connection.execute(query).fetchall())

    def build_partition_filter(self, partition_ids: Iterable[int]) -> str:
        """Return the condition that the row `t` is in one of `partition_ids`."""
        ids = ", ".join(map(str, partition_ids))
        return f"{self.partition_id} IN ({ids})" if ids else "false"


class ChangeSet(NamedTuple):
    """The changes that update a replica, in the order of their application."""

    deleted_partitions: set[int]
    deleted_rows: str
    """A relation with the columns `partition_id`, `id` and `locator`."""
    inserted_rows: str
    """A relation with the columns of the tracked relation."""
    checksums: Checksums
    """The replica's checksums afterwards."""


def track_ledger_table(name: str) -> TrackedRows:
    """Return the rows of the entry `name` of `LEDGER_TABLES`."""
    key, *_ = columns = LEDGER_TABLES[name]
    # 32 bits keep a sum of checksums within the integer range of any database.
    return TrackedRows(f"audit.{name}", f"(hash({', '.join(columns)}) >> 32)::BIGINT", id=key)


def build_change_set(connection: Connection, name: str, rows: TrackedRows, replica: Checksums) -> ChangeSet | None:
    """Return the changes for the replica `name` and record them as sent, or return None if it equals `rows`.

    A partition whose record differs from its checksum in `replica`, as after a failed transfer, is replaced whole.
    """
    if (current := rows.read_checksums(connection)) == replica:
        return None
    name_filter = f"t.TABLE_NAME = {quote_literal(name)}"
    sent = TrackedRows(f"(FROM {_TABLE} t WHERE {name_filter})", "CHECKSUM", "PARTITION_ID")
    recorded = sent.read_checksums(connection)
    changed = {partition for partition in {*current, *replica} if current.get(partition) != replica.get(partition)}
    compared = changed & {*current} & {partition for partition, _ in recorded.items() & replica.items()}
    replaced = changed - compared
    outdated = sent.build_partition_filter({*recorded} - {*current} | replaced)
    connection.execute(f"DELETE FROM {_TABLE} t WHERE {name_filter} AND {outdated}")

    def build_groups_query(partition_ids: set[int]) -> str:
        return f"""SELECT ({rows.partition_id})::BIGINT AS PARTITION_ID, ({rows.id})::BIGINT AS ID,
            {_build_sum(rows.checksum)} AS CHECKSUM, any_value({rows.locator})::VARCHAR[] AS LOCATOR
            FROM {rows.relation} t WHERE {rows.build_partition_filter(partition_ids)} GROUP BY 1, 2"""

    old_groups = f"(FROM {sent.relation} t WHERE {sent.build_partition_filter(compared)})"
    new_groups, same_rows = create_temp_table(connection, build_groups_query(compared)), "(PARTITION_ID, ID, CHECKSUM)"
    stale = create_temp_table(connection, f"FROM {old_groups} ANTI JOIN {new_groups} USING {same_rows}")
    unsent = create_temp_table(connection, f"FROM {new_groups} ANTI JOIN {old_groups} USING {same_rows}")
    connection.execute(f"""
        DROP TABLE {new_groups};
        DELETE FROM {_TABLE} t USING {stale} s WHERE {name_filter} AND t.PARTITION_ID = s.PARTITION_ID AND t.ID = s.ID;
        INSERT INTO {_TABLE} BY NAME
        SELECT {quote_literal(name)} AS TABLE_NAME, * FROM (FROM {unsent} UNION ALL {build_groups_query(replaced)})
    """)
    inserted_rows = f"""(
        FROM {rows.relation} t WHERE {rows.build_partition_filter(replaced)} UNION ALL
        FROM {rows.relation} t SEMI JOIN {unsent} u ON u.PARTITION_ID = {rows.partition_id} AND u.ID = {rows.id}
        WHERE {rows.build_partition_filter(compared)}
    )"""
    return ChangeSet(replaced & {*replica}, stale, inserted_rows, current)


def _build_sum(checksum: str) -> str:
    return f"(sum({checksum}) % {2**63})::BIGINT"
