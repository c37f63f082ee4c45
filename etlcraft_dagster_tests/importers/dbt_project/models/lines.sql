from (values (1, 1, 'a'), (1, 2, 'b'), (2, 1, null), (3, 1, 'a')) v(order_id, line, sku)
