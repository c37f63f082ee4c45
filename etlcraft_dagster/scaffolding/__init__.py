"""What `etlcraft init` writes: the example project, tables from sample files, and JSON Schemas for editors."""
