"""Reads, writes and migrates the audit tables. No other package names them."""
