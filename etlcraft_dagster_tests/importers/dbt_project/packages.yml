packages: [{local: dbt_utils}]
