"""Copies checked rows and the ledger to the targets of `publish` and `publish_flags`."""
