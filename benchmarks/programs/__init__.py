"""The timed programs. Each runs in a separate process, in the directory of a workload."""
