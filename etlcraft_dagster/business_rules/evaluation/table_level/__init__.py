"""Evaluates the rule forms `metric`, `row_count` and `freshness`."""
