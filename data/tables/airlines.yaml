table: nyc.airlines
description: The airlines that flew out of New York in 2013.
key: carrier

source:
  files: landing/airlines.csv

rules:
  - name: one_code_per_airline
    description: Each airline name has one carrier code. A second code would split the airline's totals.
    unique: name
    fail_above: 0
