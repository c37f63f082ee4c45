table: nyc.flights
description: One row for each flight out of New York's three airports.
key: flight_id

source:
  files: landing/flights_*.csv
  nulls: NA
  columns:
    dep_time: integer   # local time, such as 1745
    arr_time: integer
    dep_delay: integer  # minutes
    arr_delay: integer
    air_time: integer
    distance: integer   # miles
    time_hour: timestamp  # the hour of the scheduled departure
    minute: integer       # the minute of the scheduled departure

# Upsert: a new row replaces the existing row with the same key.
load: scd1

# Row transformations, applied in order. An invalid value becomes null, and the error is recorded in the errCol column.
conformance:
  # Build the key, such as 2013-02-05/DL863.
  - {rule: concatenation, inputs: [year, month, day], separator: "-", output: date_text}
  - {rule: casting, input: date_text, to: date, format: "%Y-%m-%d", output: flight_date}
  - {rule: drop, column: date_text}
  - {rule: concatenation, inputs: [carrier, flight], output: flight_number}
  - {rule: concatenation, inputs: [flight_date, flight_number], separator: /, output: flight_id}

  # Look up names in another table and in a versioned mapping table.
  - {rule: mapping, table: nyc.airlines, join: {carrier: carrier}, outputs: {airline: name}}
  - rule: mapping
    table: airports
    version: 1
    join: {dest: faa}
    outputs: {dest_name: name, dest_zone: tzone}
    control_measure: true

  # Derive the columns for a departure board.
  - {rule: uppercase, input: dest_name, output: board_name}
  - {rule: fill_nulls, input: tailnum, value: unassigned, output: board_plane}
  - {rule: expression, sql: "origin || '-' || dest", output: route}
  - {rule: single_column, input: dest, alias: faa, output: airport}

  # Use the departure delay until the arrival delay is available.
  - {rule: coalesce, inputs: [arr_delay, dep_delay], output: delay}
  - {rule: negation, input: delay, output: minutes_early}

  - {rule: session_conf, key: environment, output: environment}

# The load is rolled back if the conformance rules change one of these totals.
controls:
  - {name: flights, type: count}
  - {name: miles, type: aggregatedTotal, column: distance}

# In a rule, t is the evaluated row. Only rules of type REJECT (the default) exclude rows from nyc.flights_clean.
rules:
  # Wave 1: rules on each file, each day and the whole table.
  - name: file_is_complete
    description: A day has several hundred flights. The rows of a shorter file are excluded until it is waived.
    row_count: {per: file, min: 500, max_change: 40%}

  - name: distances_are_in_miles
    description: A day's mean distance is about 1,000 miles. In kilometers it would be about 1,600.
    type: REPORT
    metric: {value: avg(t.distance), group_by: flight_date, min: 800, max: 1300}

  - name: arrives_daily
    description: A file arrives every day.
    type: REPORT
    freshness: {max_age: 26h}

  # Wave 1: rules that read a single row.
  - name: leaves_new_york
    description: Any other origin indicates a wrong input file, so downstream tables are not loaded.
    accepted_values: {column: origin, values: [EWR, JFK, LGA]}
    fail_above: 0

  - name: distance_is_plausible
    description: No flight from New York is longer than the one to Honolulu.
    range: {column: distance, min: 1, max: 5000}

  - name: destination_is_a_code
    description: An airport code has three letters.
    pattern: {column: dest, regex: "[A-Z]{3}"}

  - name: departed
    description: A flight with no departure time was cancelled.
    type: REPORT
    not_null: dep_time

  - name: arrived
    description: A flight that took off has an arrival time.
    type: INCOMPLETE
    broken_when: t.dep_time IS NOT NULL AND t.arr_time IS NULL
    examples:
      breaks:
        - {dep_time: 2230}
      passes:
        - {dep_time: 2230, arr_time: 105}
        - {dep_time: null, arr_time: null}  # cancelled

  # Wave 2: rules that read the aircraft register or other flights.
  - name: plane_is_registered
    description: The tail number is in the aircraft register.
    wave: 2
    type: INCOMPLETE
    references: {column: tailnum, table: nyc.planes, to: tailnum}

  - name: plane_is_an_airliner
    description: The plane has at least ten seats. A smaller plane indicates a wrong tail number.
    wave: 2
    sql: SELECT 1 FROM nyc.planes_current p WHERE p.tailnum = t.tailnum AND p.seats < 10
    fail_above: 10%
    examples:
      given:
        nyc.planes:
          - {tailnum: N737MQ, seats: 4, ACTIVE_FLAG: "Y"}
          - {tailnum: N711ZX, seats: 178, ACTIVE_FLAG: "Y"}
      breaks:
        - {tailnum: N737MQ}
      passes:
        - {tailnum: N711ZX}

  - name: one_flight_at_a_time
    description: A plane cannot take off while it is in the air.
    wave: 2
    sql: |
      SELECT 1 FROM nyc.flights earlier
      WHERE earlier.tailnum = t.tailnum
        AND date_diff(
          'minute',
          earlier.time_hour + to_minutes(earlier.minute + earlier.dep_delay),
          t.time_hour + to_minutes(t.minute + t.dep_delay)
        ) BETWEEN 1 AND earlier.air_time

  # Wave 3: a rule that reads the flags of the earlier waves.
  - name: can_be_traced
    description: A flight with neither an arrival time nor a registered plane can be traced only by its airline.
    wave: 3
    type: REPORT
    scope: flagged
    sql: |
      SELECT 1 FROM audit.open_flags f
      WHERE f.target_table = 'nyc.flights' AND f.key = t.flight_id AND f.type = 'INCOMPLETE'
      HAVING count(*) > 1
