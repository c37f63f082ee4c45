"""The Engine DB: the rules and the run log, which other programs can read and write while the warehouse is locked."""

from etlcraft_dagster.engine_db.client import EngineDb
from etlcraft_dagster.engine_db.inserted_rules import remove_inserted_rules
from etlcraft_dagster.engine_db.run_log import FinalStatus, PendingRun

__all__ = ["EngineDb", "FinalStatus", "PendingRun", "remove_inserted_rules"]
