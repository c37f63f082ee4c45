table: nyc.planes
description: The aircraft register. Earlier versions of a changed row are kept as history.
key: tailnum

source:
  files: landing/planes_*.csv
  nulls: NA
  columns: {year: integer, engines: integer, seats: integer}

load: scd2

conformance:
  - {rule: drop, column: speed}  # null in almost every row
  - {rule: literal, output: register, value: FAA}

rules:
  - name: year_is_known
    description: The plane has a year of manufacture.
    type: INCOMPLETE
    not_null: year
