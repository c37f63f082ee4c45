"""The fixtures that every test can request. Dagster and Playwright are imported only by the fixtures that use them."""

import shutil

import pytest

from etlcraft_dagster_tests.support.environment import require_module, require_program
from etlcraft_dagster_tests.support.processes import LOOPBACK
from etlcraft_dagster_tests.support.project import ProjectFixture
from etlcraft_dagster_tests.support.source import SourceFixture
from etlcraft_dagster_tests.support.webhook import start_webhook_server


@pytest.fixture(scope="session")
def create_project(tmp_path_factory):
    """Return a factory of empty projects, for Hypothesis examples, wider fixture scopes and second projects."""
    # Unlike tmp_path, the directory name excludes the test name, which an assertion on a message could match.
    return lambda: ProjectFixture(tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(create_project):
    """Return an empty `ProjectFixture`."""
    return create_project()


@pytest.fixture
def source(project):
    """Return a `SourceFixture` on `project`."""
    return SourceFixture(project)


@pytest.fixture
def webhook(project):
    """Yield a `WebhookServer` that receives the alerts of `project`."""
    with start_webhook_server(project) as server:
        yield server


@pytest.fixture(scope="session")
def dagster_instance_template(create_project):
    """Return the directory of an empty Dagster instance, which is faster to copy than to create."""
    from etlcraft_dagster_tests.support.dagster_fixture import open_dagster_fixture

    project = create_project()
    with open_dagster_fixture(project):
        return project.root / ".dagster"


@pytest.fixture
def dagster(project, dagster_instance_template):
    """Yield a `DagsterFixture` on an empty instance in `project`."""
    from etlcraft_dagster_tests.support.dagster_fixture import open_dagster_fixture

    shutil.copytree(dagster_instance_template, project.root / ".dagster")
    with open_dagster_fixture(project) as fixture:
        yield fixture


@pytest.fixture(scope="module")
def browser():
    """Yield a Chromium that can reach only loopback.

    The scope is one module because Playwright keeps an event loop running, which breaks `asyncio.run` in other tests.
    """
    require_module("playwright")
    executable = require_program("chromium", "chromium-browser")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        resolver_rules = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}"
        yield playwright.chromium.launch(executable_path=executable, args=[resolver_rules])
