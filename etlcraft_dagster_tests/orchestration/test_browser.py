"""Dagster's UI on the example, in Chromium. The tests share one server and one warehouse."""

import json
import re
import shutil

import pytest

from etlcraft_dagster.warehouse import connect
from etlcraft_dagster_tests.support.dagster_server import start_dagster_server
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT
from etlcraft_dagster_tests.support.processes import TIMEOUT_SECONDS, wait_until

playwright = pytest.importorskip("playwright.sync_api")

pytestmark = pytest.mark.slow

LOCATION = "/locations/etlcraft_dagster.definitions"


class ExampleSession:
    def __init__(self, project, server, page):
        self.project, self.server, self.page = project, server, page

    def query_rows(self, sql):
        with connect(self.project.load_config(), read_only=True) as connection:
            return connection.execute(sql).fetchall()

    def get_evaluated_rules(self, action, expect_failure=False):
        """Call `action`, wait for the runs that it launches, and return the rules that they evaluated."""
        [(last,)] = self.query_rows("SELECT max(started_at) FROM audit.rule_runs")
        run_count = len(self.server.get_runs())
        action()
        wait_until(lambda: len(self.server.get_runs()) > run_count and "REQUESTED" not in self._get_backfill_statuses())
        statuses = {status for _, status in self.server.wait_for_finished_runs(run_count + 1)[run_count:]}
        assert ("FAILURE" in statuses) == expect_failure
        return sorted(
            rule for (rule,) in self.query_rows(f"SELECT rule FROM audit.rule_runs WHERE started_at > '{last}'")
        )

    def _get_backfill_statuses(self):
        return str(
            self.server.post_graphql(
                "{ partitionBackfillsOrError { ... on PartitionBackfills { results { status } } } }"
            )
        )

    def list_rule_names(self, *tables, wave=None):
        rules = (rule for table in tables for rule in self.project.load_config().get_table(table).rules)
        return sorted(rule.name for rule in rules if wave in (None, rule.wave))

    def click_button(self, name):
        self.page.get_by_role("button", name=name).first.click()

    def launch_job(self, job, config):
        self.page.goto(f"{LOCATION}/jobs/{job}/playground")
        self.page.get_by_text(re.compile("Scaffold missing config")).wait_for()
        self.page.locator(".CodeMirror").evaluate(
            "(editor, text) => editor.CodeMirror.setValue(text)", json.dumps(config)
        )
        self.page.wait_for_timeout(2000)  # the launchpad debounces edits
        self.click_button("Launch Run")

    def reload_definitions(self, new_check):
        self.page.goto("/asset-groups")
        self.click_button("Reload definitions")
        query = "{ assetNodes { assetChecksOrError { ... on AssetChecks { checks { name } } } } }"
        wait_until(lambda: new_check in str(self.server.post_graphql(query)))
        self.page.reload()

    def open_check(self, table, check):
        self.page.goto(f"/assets/nyc/{table}?view=checks&checkDetail={check}")

    def assert_page_contains(self, text):
        playwright.expect(self.page.locator("body")).to_contain_text(
            text, timeout=TIMEOUT_SECONDS * 1000, use_inner_text=True
        )


@pytest.fixture(scope="module")
def example(create_project, browser):
    project = create_project()
    ignored_files = shutil.ignore_patterns("warehouse.duckdb*", "engine.db*", ".dagster", "*2013-02-08*")
    shutil.copytree(REPOSITORY_ROOT / "data", project.root, ignore=ignored_files, dirs_exist_ok=True)
    project.run_cli("run")
    with start_dagster_server(project) as server:
        page = browser.new_page(base_url=server.url)
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        yield ExampleSession(project, server, page)


def test_check_page_explains_flags_and_lists_their_keys(example):
    [(count, key)] = example.query_rows(
        "SELECT count(*), min_by(key, (length(key), key)) FROM audit.open_flags WHERE rule = 'arrived'"
    )
    example.open_check("flights", "arrived")
    for text in (f"Open flags: {count}.", "The rule's type is", json.dumps(key)):
        example.assert_page_contains(text)


def test_flags_overview_shows_total_of_all_waves(example):
    [(count,)] = example.query_rows("SELECT count(*) FROM audit.open_flags WHERE target_table = 'nyc.flights'")
    example.page.goto("/assets/flags/nyc/flights")
    example.assert_page_contains(re.compile(rf"\nopen\s+.*\s+{count:,}\n"))


def test_execute_button_evaluates_one_check(example):
    example.open_check("flights", "arrived")
    assert example.get_evaluated_rules(lambda: example.click_button(re.compile("Execute$"))) == ["arrived"]


def test_materializing_table_evaluates_its_rules(example):
    example.page.goto("/assets/nyc/planes")
    assert example.get_evaluated_rules(
        lambda: example.click_button(re.compile("Materialize$"))
    ) == example.list_rule_names("planes")
    [(count,)] = example.query_rows("SELECT count(*) FROM nyc.planes")
    example.assert_page_contains(f"{count:,}")


def test_materializing_partition_evaluates_its_wave(example):
    example.page.goto("/assets/flags/nyc/flights?view=partitions&partition=2")
    example.click_button("Materialize")
    assert example.get_evaluated_rules(lambda: example.click_button("Launch 1 run")) == example.list_rule_names(
        "flights", wave=2
    )
    example.page.goto("/assets/flags/nyc/flights?view=checks&checkDetail=business_rules")
    example.page.get_by_text("Execution history").wait_for()
    example.page.get_by_text("Partitions").last.click()
    example.assert_page_contains(re.compile(r"Failed \(3\).*Missing \(0\)", re.DOTALL))


def test_materialize_all_evaluates_each_rule_once(example):
    example.page.goto("/asset-groups")
    example.click_button("Materialize all")
    tables = [table.id for table in example.project.load_config().tables]
    assert example.get_evaluated_rules(lambda: example.click_button("Launch backfill")) == example.list_rule_names(
        *tables
    )


def test_launchpad_forces_run(example):
    with connect(example.project.load_config()) as connection:
        connection.execute("UPDATE nyc.planes SET year = 2000 WHERE year IS NULL")
    example.get_evaluated_rules(
        lambda: example.launch_job("business_rules", {"resources": {"etlcraft": {"config": {"force": True}}}})
    )
    example.assert_page_contains(re.compile(r"Success\s+Run of"))
    example.open_check("planes", "year_is_known")
    example.assert_page_contains("Open flags: 0.")


def test_launchpad_grants_waiver_and_updates_check(example):
    example.page.goto(f"{LOCATION}/jobs/waive/playground")
    playwright.expect(example.page.locator(".CodeMirror")).to_contain_text("until:", timeout=TIMEOUT_SECONDS * 1000)
    [(key,)] = example.query_rows("SELECT min(key) FROM audit.open_flags WHERE rule = 'arrived'")
    waiver = {"table": "nyc.flights", "rule": "arrived", "keys": [key], "reason": "Diverted.", "by": "operations"}
    example.get_evaluated_rules(lambda: example.launch_job("waive", {"ops": {"waive_flags": {"config": waiver}}}))
    assert example.query_rows("SELECT key, waived_by FROM audit.waivers") == [(key, "operations")]
    example.open_check("flights", "arrived")
    example.assert_page_contains("of which 1 waived")
    example.assert_page_contains("Diverted.")


def test_sensor_loads_new_file_after_rule_is_renamed_without_reload(example):
    rename_rule(example, "year_is_known", "year_is_set")
    example.page.goto(f"{LOCATION}/sensors/new_files")
    evaluated_rules = example.get_evaluated_rules(
        lambda: example.project.write_file("landing/planes_2013-02-09.csv", read_first_plane(example))
    )
    # year_is_known is retired, and flights has a `references` rule on planes.
    assert evaluated_rules == sorted(["year_is_known", *example.list_rule_names("planes", "flights")])
    example.assert_page_contains("1 run requested")
    rename_rule(example, "year_is_set", "year_is_known")


def rename_rule(example, old_name, new_name):
    planes = example.project.get_path("tables/planes.yaml")
    planes.write_text(planes.read_text().replace(old_name, new_name))


def read_first_plane(example):
    return "".join(next(example.project.root.glob("landing/planes_*")).read_text().splitlines(keepends=True)[:2])


def test_failed_run_shows_results_and_can_be_reexecuted(example):
    planes = example.project.get_path("tables/planes.yaml")
    original_yaml = planes.read_text()
    planes.write_text(
        original_yaml + "  - {name: failing, broken_when: \"CAST('*' || t.tailnum || '*' AS INT) > 0\"}\n"
    )
    example.project.run_cli("run", "planes", exit_code=1)
    example.reload_definitions("failing")
    example.open_check("planes", "failing")
    example.assert_page_contains(re.compile(r"The rule failed: .*'\*N\w+\*'"))
    example.open_check("planes", "year_is_known")
    [(count,)] = example.query_rows("SELECT count(*) FROM audit.open_flags WHERE rule = 'year_is_known'")
    example.assert_page_contains(f"Open flags: {count}.")

    planes.write_text(original_yaml + "  - {name: failing, not_null: tailnum}\n")
    last = example.server.post_graphql("{ runsOrError(limit: 1) { ... on Runs { results { id } } } }")
    example.page.goto(f"/runs/{last['runsOrError']['results'][0]['id']}")
    assert example.get_evaluated_rules(lambda: example.click_button("Re-execute")) == ["failing"]


def test_materialize_all_stops_at_wave_above_threshold(example):
    flights = example.project.get_path("tables/flights.yaml")
    flights.write_text(flights.read_text() + "  - {name: limited, broken_when: t.distance > 2000, fail_above: 0}\n")
    example.reload_definitions("limited")
    example.click_button("Materialize all")
    rules = example.get_evaluated_rules(lambda: example.click_button("Launch backfill"), expect_failure=True)
    assert set(rules) & set(example.list_rule_names("flights")) == set(example.list_rule_names("flights", wave=1))
    stats = example.server.post_graphql(
        '{ assetNodes(assetKeys: [{path: ["flags", "nyc", "flights"]}]) { partitionStats { numMaterialized } } }'
    )
    assert stats["assetNodes"] == [{"partitionStats": {"numMaterialized": 0}}]
