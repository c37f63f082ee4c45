# The Dagster instance of this project. etlcraft never overwrites this file, so you can edit it.
telemetry:
  enabled: false
python_logs:
  python_log_level: INFO
nux:
  enabled: false
run_storage:
  module: etlcraft_dagster.orchestration.storage
  class: Runs
  config: {base_dir: {env: DAGSTER_HOME}}
event_log_storage:
  module: etlcraft_dagster.orchestration.storage
  class: EventLog
  config: {base_dir: {env: DAGSTER_HOME}}
schedule_storage:
  module: etlcraft_dagster.orchestration.storage
  class: Ticks
  config: {base_dir: {env: DAGSTER_HOME}}
# Steps log through Dagster, so there is no output to capture.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager
retention:
  sensor:
    purge_after_days: {skipped: 1}
