table: nyc.punctuality
description: Flight counts per airline and day, computed from the clean view of the flights.
key: [flight_date, carrier]

source:
  # The clean view excludes rows with a conformance error or an open REJECT flag.
  sql: |
    SELECT flight_date, carrier, airline,
      count(*) AS flights,
      count(*) FILTER (dep_time IS NULL) AS cancelled,
      count(*) FILTER (delay >= 15) AS late
    FROM nyc.flights_clean
    GROUP BY ALL

rules:
  - name: flew_most_flights
    description: An airline cancelled more than half of a day's flights.
    type: REPORT
    broken_when: t.cancelled > t.flights / 2
