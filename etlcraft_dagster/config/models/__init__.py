"""The pydantic models of the YAML files. Field docstrings become the descriptions in the JSON schemas."""
