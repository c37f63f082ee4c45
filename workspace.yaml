load_from:
  - python_module: etlcraft_dagster.definitions
