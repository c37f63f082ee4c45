"""The sensors `new_files` and `new_pipeline_runs`."""
