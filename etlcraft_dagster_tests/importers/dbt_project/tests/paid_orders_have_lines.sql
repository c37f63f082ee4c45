-- Each paid order has a line.
select id from {{ ref('paid_orders') }}

where not exists (select 1 from {{ ref('lines') }} where order_id = id) -- no line
