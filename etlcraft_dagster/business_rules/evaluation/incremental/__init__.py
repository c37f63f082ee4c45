"""Limits a rule with `scope: table` to the keys whose result can differ from that of its last evaluation."""
