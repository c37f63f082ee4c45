"""The `mapping` rule: mapping table versions, loading, filtering and lookup."""
