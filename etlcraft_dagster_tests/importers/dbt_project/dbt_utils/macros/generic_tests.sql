{# Generic tests with the names, arguments and semantics of those in dbt-utils, which is on no package registry. #}

{% test accepted_range(model, column_name, min_value=none, max_value=none, inclusive=true) %}
select * from {{ model }} where false
{% if min_value is not none %} or not {{ column_name }} {{ ">=" if inclusive else ">" }} {{ min_value }} {% endif %}
{% if max_value is not none %} or not {{ column_name }} {{ "<=" if inclusive else "<" }} {{ max_value }} {% endif %}
{% endtest %}

{% test expression_is_true(model, expression, column_name="") %}
select * from {{ model }} where not ({{ column_name }} {{ expression }})
{% endtest %}

{% test not_accepted_values(model, column_name, values) %}
select distinct {{ column_name }} from {{ model }} where {{ column_name }} in ('{{ values | join("', '") }}')
{% endtest %}

{% test not_empty_string(model, column_name) %}
select * from {{ model }} where trim({{ column_name }}) = ''
{% endtest %}

{% test unique_combination_of_columns(model, combination_of_columns) %}
select 1 from {{ model }} group by {{ combination_of_columns | join(", ") }} having count(*) > 1
{% endtest %}

{% test equal_rowcount(model, compare_model) %}
{{ config(fail_calc="sum(difference)") }}
select (select count(*) from {{ model }}) - (select count(*) from {{ compare_model }}) as difference
{% endtest %}
