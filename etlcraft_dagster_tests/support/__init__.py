"""Fixtures and helpers shared by all test packages. Tests import only from here, never from each other."""
