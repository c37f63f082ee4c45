from datetime import datetime

from etlcraft_dagster.pipeline import Incident, IncidentLog

RELEASED_FILE = (
    '{"standing": [[["load", "shop.orders", ""], "2026-01-02 03:04:05"]], "announced": [["load", "shop.orders", ""]]}'
)


def test_incident_log_reads_and_writes_released_file_format(project):
    path = project.write_file("warehouse.duckdb.stoppages", RELEASED_FILE)
    log, incident = IncidentLog.read(project.load_config()), Incident("load", "shop.orders")
    assert (log.active, log.notified) == ({incident: datetime(2026, 1, 2, 3, 4, 5)}, {incident})
    path.unlink()
    log.write()
    assert path.read_text() == RELEASED_FILE
