"""Importer for Menas exports."""
