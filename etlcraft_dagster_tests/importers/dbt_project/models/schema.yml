sources:
  - name: crm
    schema: main
    tables:
      - name: accounts
        identifier: customers
        columns:
          - name: email
            data_tests: [not_null]
          - name: id
            data_tests:
              - relationships: {arguments: {to: "ref('orders')", field: customer_id}}

seeds:
  - name: customers
    columns:
      - {name: id, data_tests: [unique, not_null]}
      - {name: email, data_tests: [unique, dbt_utils.not_empty_string]}

models:
  - name: orders
    data_tests:
      - unique: {arguments: {column_name: lower(key)}}
      - dbt_utils.expression_is_true: {arguments: {expression: amount > id}}
      - dbt_utils.equal_rowcount: {arguments: {compare_model: "ref('lines')"}}
      - dbt_utils.unique_combination_of_columns: {arguments: {combination_of_columns: [customer_id, parent_id]}}
    columns:
      - {name: id, data_tests: [unique, not_null]}
      - name: customer_id
        data_tests:
          - relationships:
              arguments: {to: "source('crm', 'accounts')", field: id}
              config: {where: id > 1}
          - unique: {config: {where: "key <> 'z'"}}
          - not_null: {config: {error_if: ">1", warn_if: ">1"}}
      - name: parent_id
        data_tests:
          - relationships: {arguments: {to: "ref('orders')", field: id}}
      - name: status
        data_tests:
          - accepted_values: {arguments: {values: [open, paid, "null"]}}
          - accepted_values:
              name: at_most_one_unknown_status
              arguments: {values: [open, paid]}
              config: {error_if: ">1", warn_if: ">1"}
          - dbt_utils.not_accepted_values: {arguments: {values: [lost]}, config: {severity: warn}}
      - name: Is Gift
        quote: true
        data_tests:
          - accepted_values: {arguments: {values: [true, false], quote: false}}
      - name: amount
        data_tests:
          - not_null: {config: {where: "status = 'paid' or id > 4"}}
          - dbt_utils.accepted_range: {arguments: {min_value: 0, max_value: 50}}
          - dbt_utils.accepted_range: {arguments: {min_value: 0, inclusive: false}}
          - dbt_utils.accepted_range: {arguments: {max_value: "{{ var('max_amount') }}"}}
          - dbt_utils.expression_is_true: {arguments: {expression: "% 10 = 0"}, config: {limit: 1, error_if: ">1", warn_if: ">1"}}
  - name: lines
    data_tests:
      - dbt_utils.unique_combination_of_columns: {arguments: {combination_of_columns: [order_id, line]}}
    columns:
      - name: order_id
        data_tests:
          - relationships: {arguments: {to: "ref('orders')", field: id}}
  - name: events
    columns:
      - name: kind
        data_tests:
          - not_null
          - accepted_values: {arguments: {values: [click, view]}, config: {severity: warn}}
  - name: prices
    columns:
      - {name: id, data_tests: [unique]}
      - {name: price, data_tests: [not_null]}
  - name: paid_orders
    columns:
      - {name: amount, data_tests: [not_null]}
