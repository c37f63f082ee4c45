from functools import partial

import pytest

from etlcraft_dagster.engine_db import EngineDb
from etlcraft_dagster_tests.support.postgres import execute_sql


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, project):
    """Configure an Engine DB that does not exist yet, and return its URL."""
    url = f"sqlite:///{project.root}/engine.db"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_url")
    project.write_settings(engine_db=url)
    return url


@pytest.fixture
def external_client(url):
    """Return a function that executes SQL in the Engine DB, as another program would."""
    return partial(execute_sql, url)


@pytest.fixture
def engine_db(project, url):
    with EngineDb(project.load_config()) as engine_db:
        engine_db.runs.skip_ids(0)
        yield engine_db
