"""Starts Dagster's web server and daemon, and queries their GraphQL API."""

import time
from contextlib import contextmanager, suppress

import requests

from etlcraft_dagster_tests.support.environment import SCRIPTS_DIRECTORY
from etlcraft_dagster_tests.support.processes import LOOPBACK, TIMEOUT_SECONDS, find_free_port, start_server, wait_until

POLL_INTERVAL_SECONDS = 0.5


class DagsterClient:
    """A GraphQL client for the web server on the loopback port `port`."""

    def __init__(self, port):
        self.url = f"http://{LOOPBACK}:{port}"

    def post_graphql(self, query):
        """Return the `data` of the response to `query`."""
        return requests.post(f"{self.url}/graphql", json={"query": query}, timeout=TIMEOUT_SECONDS).json()["data"]

    def is_ready(self):
        """Return whether the server responds to queries."""
        with suppress(requests.ConnectionError):
            return bool(self.post_graphql("{ version }"))
        return False

    def get_runs(self):
        """Return (job_name, status) for each run, oldest first."""
        response = self.post_graphql("{ runsOrError { ... on Runs { results { jobName status } } } }")
        return [(run["jobName"], run["status"]) for run in reversed(response["runsOrError"]["results"])]

    def wait_for_finished_runs(self, min_count):
        """Wait until there are at least `min_count` runs and all have finished, and return them."""

        def get_runs_if_finished():
            runs = self.get_runs()
            return len(runs) >= min_count and all(status in ("SUCCESS", "FAILURE") for _, status in runs) and runs

        return wait_until(get_runs_if_finished, interval_seconds=POLL_INTERVAL_SECONDS)

    def wait_for_sensor_ticks(self, tick_count):
        """Wait until every sensor has completed `tick_count` more ticks."""
        ticks = f"ticks(afterTimestamp: {time.time()}, statuses: [SKIPPED, SUCCESS]) {{ id }}"
        sensors = f"sensors {{ sensorState {{ {ticks} }} }}"
        query = f"{{ repositoriesOrError {{ ... on RepositoryConnection {{ nodes {{ {sensors} }} }} }} }}"

        def count_ticks_by_sensor():
            nodes = self.post_graphql(query)["repositoriesOrError"]["nodes"]
            return [len(sensor["sensorState"]["ticks"]) for node in nodes for sensor in node["sensors"]]

        wait_until(
            lambda: min(count_ticks_by_sensor(), default=0) >= tick_count, interval_seconds=POLL_INTERVAL_SECONDS
        )


@contextmanager
def start_dagster_server(project, program="etlcraft", subcommand="ui", cwd=None):
    """Run `program subcommand` in `cwd` (by default the root of `project`) and yield a `DagsterClient`."""
    port = find_free_port()
    client = DagsterClient(port)
    command = [SCRIPTS_DIRECTORY / program, subcommand, "--port", port]
    log_path = project.get_path("ui.log")
    with start_server(command, cwd=cwd or project.root, log_path=log_path, is_ready=client.is_ready) as process:
        yield client
        process.terminate()
        process.wait(TIMEOUT_SECONDS)
