from (values
  (1, 1, 'open', 10, true, null, 'a'), (2, 2, 'paid', 20, false, 1, 'b'), (3, 3, 'paid', 30, true, 1, 'c'),
  (4, null, 'open', null, null, 2, null)
) v(id, customer_id, status, amount, "Is Gift", parent_id, key)
