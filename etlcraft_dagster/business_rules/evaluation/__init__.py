"""Evaluates compiled rules in waves, and computes and records their flag changes."""
