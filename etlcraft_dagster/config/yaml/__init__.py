"""Reads, validates and writes YAML."""
