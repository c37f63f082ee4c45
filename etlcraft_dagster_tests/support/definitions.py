"""Fields of shop.orders, the default table of the tests, and business rules for it."""

ORDERS_FIELDS = {"source": {"columns": {"id": "long", "amount": "integer"}}, "key": "id"}

NEGATIVE_RULE = {"name": "negative", "broken_when": "t.amount < 0"}
LARGE_RULE = {"name": "large", "broken_when": "t.amount > 99", "wave": 2}
# Raises a conversion error on a row whose `note` is not an integer.
FAILING_RULE = {"name": "failing", "broken_when": "CAST(t.note AS INTEGER) > 0"}
