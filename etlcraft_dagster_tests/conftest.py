"""Configures the environment, Hypothesis and the timeouts, and registers the shared fixtures."""

import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.configuration import set_hypothesis_home_dir

SLOW_TEST_TIMEOUT_SECONDS = 900

os.environ |= {"DAGSTER_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ.pop("DAGSTER_HOME", None)
os.environ.pop("ETLCRAFT_PROJECT", None)
# A shell's background job ignores SIGINT. Subprocesses would inherit that, and tests could not interrupt them.
signal.signal(signal.SIGINT, signal.default_int_handler)

set_hypothesis_home_dir(Path(tempfile.gettempdir(), f"etlcraft-hypothesis-{os.getuid()}"))
settings.register_profile(
    "etlcraft",
    max_examples=50,
    deadline=None,
    database=None,
    derandomize=bool(os.environ.get("CI")),
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow],
)
# For a longer search: pytest --hypothesis-profile=fuzz --timeout=0
settings.register_profile("fuzz", settings.get_profile("etlcraft"), max_examples=10_000, derandomize=False)
settings.load_profile("etlcraft")

pytest.register_assert_rewrite("etlcraft_dagster_tests.support")
pytest_plugins = ["etlcraft_dagster_tests.support.fixtures", "etlcraft_dagster_tests.support.postgres"]


def pytest_collection_modifyitems(items):
    """Give each test marked `slow` a longer timeout than the default in pyproject.toml."""
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(SLOW_TEST_TIMEOUT_SECONDS))
