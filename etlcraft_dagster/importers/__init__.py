"""Importers that convert definitions from dbt, Menas and etl-craft to project files."""
