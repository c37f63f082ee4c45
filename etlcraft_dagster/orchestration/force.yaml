# Run options that evaluate every row. Pass this file to `dagster job execute --config` or `dg launch --config`.
resources:
  etlcraft:
    config:
      force: true
