"""Importer for the data tests of a dbt manifest."""
