"""Benchmarks that compare etlcraft with its peers on identical workloads. Run them with `python -m benchmarks`."""
