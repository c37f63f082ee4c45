from (values (1, 'click'), (1, 'click'), (2, 'view')) v(customer_id, kind)
