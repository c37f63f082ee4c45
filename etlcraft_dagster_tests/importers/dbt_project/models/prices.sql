from (values (1, 5, 'Y'), (2, 6, 'N')) v(id, price, active_flag)
