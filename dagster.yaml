# Settings for the temporary instance that `dagster` and `dg` create in this directory.
telemetry:
  enabled: false
python_logs:
  python_log_level: INFO
nux:
  enabled: false
