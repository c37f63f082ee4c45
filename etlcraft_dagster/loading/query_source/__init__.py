"""Loads the rows of a `sql` source."""
