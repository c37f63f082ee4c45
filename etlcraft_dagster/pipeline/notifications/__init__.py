"""Incidents, webhook alerts and ledger replication, which follow each step."""
