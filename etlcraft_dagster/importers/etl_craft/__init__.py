"""Importer for etl-craft Engine DBs."""
