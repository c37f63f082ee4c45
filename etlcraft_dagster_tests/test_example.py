"""Checks the example project in data/ against a plain Python oracle and against its README."""

import csv
import re
import shutil
from collections import Counter, defaultdict
from datetime import datetime, timedelta

import pytest

from etlcraft_dagster.config import load_project
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT

EXAMPLE_ROOT = REPOSITORY_ROOT / "data"
IGNORE_RUN_OUTPUT = shutil.ignore_patterns("warehouse.duckdb*", "engine.db*", ".dagster", "report.html")


def read_csv_rows(root, pattern):
    for file in sorted(root.glob(pattern)):
        for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines()):
            yield {name: None if value == "NA" else value for name, value in row.items()}


def is_airborne(flight, timestamp):
    return flight["air_time"] and timedelta() < timestamp - get_departure_time(flight) <= timedelta(
        minutes=int(flight["air_time"])
    )


def get_departure_time(flight):
    return datetime.fromisoformat(flight["time_hour"]) + timedelta(
        minutes=int(flight["minute"]) + int(flight["dep_delay"])
    )


def compute_expected_results(root):
    """Return the expected open flags, and the keys of the clean flights."""
    flights = {f"2013-02-0{f['day']}/{f['carrier']}{f['flight']}": f for f in read_csv_rows(root, "landing/flights_*")}
    planes = {plane["tailnum"]: plane for plane in read_csv_rows(root, "landing/planes_*")}
    airports = {airport["faa"] for airport in read_csv_rows(root, "mappings/airports/v1.csv")}
    by_plane = defaultdict(list)
    for flight in flights.values():
        by_plane[flight["tailnum"]].append(flight)

    flags = {("year_is_known", tailnum) for tailnum, plane in planes.items() if not plane["year"]}
    clean = set()
    for key, flight in flights.items():
        tailnum, departed = flight["tailnum"], flight["dep_time"]
        violations = {
            "departed": not departed,
            "arrived": departed and not flight["arr_time"],
            "plane_is_registered": tailnum and tailnum not in planes,
            "plane_is_an_airliner": tailnum in planes and int(planes[tailnum]["seats"]) < 10,
            "one_flight_at_a_time": departed
            and any(is_airborne(f, get_departure_time(flight)) for f in by_plane[tailnum]),
        }
        violations["can_be_traced"] = violations["arrived"] and violations["plane_is_registered"]
        flags |= {(rule, key) for rule, is_violated in violations.items() if is_violated}
        if flight["dest"] in airports and not (
            violations["plane_is_an_airliner"] or violations["one_flight_at_a_time"]
        ):
            clean.add(key)

    balance = Counter()
    for key in clean:
        balance[f'["{key[:10]}","{flights[key]["carrier"]}"]'] += 1 if flights[key]["dep_time"] else -1
    return flags | {("flew_most_flights", day) for day, flown in balance.items() if flown < 0}, clean


@pytest.mark.slow
def test_example_flags_match_oracle_and_readme_after_each_run(project):
    shutil.copytree(EXAMPLE_ROOT, project.root, dirs_exist_ok=True, ignore=IGNORE_RUN_OUTPUT)
    for file in EXAMPLE_ROOT.glob("friday/*"):
        project.get_path(f"landing/{file.name}").unlink(missing_ok=True)
    assert project.invoke_cli("validate").startswith("No errors found")

    flags_by_run = []
    for new_files in ((), EXAMPLE_ROOT.glob("friday/*")):
        for file in new_files:
            shutil.copy(file, project.get_path("landing"))
        project.run_cli("run")
        flags, clean = compute_expected_results(project.root)
        assert set(project.get_open_flags()) == flags
        assert set(project.query_column("SELECT flight_id FROM nyc.flights_clean")) == clean
        assert project.query_column("SELECT sum(flights) FROM nyc.punctuality") == [len(clean)]
        flags_by_run.append(flags)

    thursday, friday = flags_by_run
    counts = [Counter(rule for rule, _ in flags) for flags in (thursday, friday - thursday, thursday - friday)]
    documented = re.findall(
        r"^\| `(\w+)` \| (\d+) \| (\d+) \| (\d+) ", (EXAMPLE_ROOT / "README.md").read_text(), re.MULTILINE
    )
    assert set(documented) == {(rule, *(str(count[rule]) for count in counts)) for rule, _ in thursday | friday}
    assert project.query_rows("SELECT count(*), count(*) FILTER (len(errCol) > 0) FROM nyc.flights") == [(3659, 80)]


def test_example_is_small_and_uses_all_twelve_conformance_rules():
    assert len({rule.rule for table in load_project(EXAMPLE_ROOT).tables for rule in table.conformance}) == 12
    assert sum(file.stat().st_size for file in EXAMPLE_ROOT.rglob("*.csv")) < 1_000_000
