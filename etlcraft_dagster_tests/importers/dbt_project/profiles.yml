shop:
  target: test
  outputs:
    test: {type: duckdb, path: dwh.duckdb, threads: 1}
