"""Control measures, compatible with Atum and its `_INFO` files."""
