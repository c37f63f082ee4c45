import pytest

from etlcraft_dagster_tests.pipeline.publishing.helpers import TargetFixture


@pytest.fixture(params=["file", "postgres"])
def target(request, project):
    return TargetFixture(project, request.getfixturevalue("postgres_url") if request.param == "postgres" else None)
