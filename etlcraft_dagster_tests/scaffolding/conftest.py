import pytest

from etlcraft_dagster_tests.scaffolding.helpers import InitFixture


@pytest.fixture
def init(project):
    return InitFixture(project)
