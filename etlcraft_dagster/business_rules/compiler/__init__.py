"""Validates rule definitions and compiles them to SQL conditions."""
