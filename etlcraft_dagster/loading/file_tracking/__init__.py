"""Detects new, changed and duplicate input files."""
