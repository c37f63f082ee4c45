"""Any bytes in a project's files are either loaded or rejected with a file and a line."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlcraft_dagster.errors import DefinitionError
from etlcraft_dagster_tests.support.environment import REPOSITORY_ROOT
from etlcraft_dagster_tests.support.strategies import mutations

SETTINGS = b"""\
warehouse: warehouse.duckdb
engine_db: sqlite:///engine.db
landing: ${UNSET_LANDING:-.}
max_parallel_tasks: 8
lock_timeout: 300
conf: {region: north}
connections:
  shop: postgresql://user:hunter2@127.0.0.1/shop
alerts:
  webhook: http://127.0.0.1/hunter2
publish_flags: shop
spark:
  master: local
  conf: {a: hunter2}
schedule: 0 6 * * *
"""
EXTERNAL_TABLE = b"""\
table: shop.orders
key: [id, line]
source: {external: true, connection: shop}
asset_key: a/b
task: nightly
rules:
  - &first
    name: known
    references: {column: a, table: shop.parents, to: id}
    fail_above: 2%
    examples:
      breaks: [{a: 1}]
      given: {shop.parents: [{id: 2}]}
  - <<: *first
    name: second
    renamed_from: older
    wave: 2
"""
TABLES = [EXTERNAL_TABLE, *(file.read_bytes() for file in sorted((REPOSITORY_ROOT / "data/tables").iterdir()))]
EDGE_CASE_VALUES = rb"""
    null ~ [] {} [[]] [null] {a:[]} [{}] "" "\0" "\ud800" "\U0001F600" . .. a.b.c.d "a"."" -1 0 1e999 .nan nan inf true
    99999999999999999999999 *first &x !!binary !tag | > ? - % ${ ${} ${UNSET} ~nobody/x / {a} "{a}{a}" "{" "[" **
    decimal(0,9) decimal(9) 100% "%" "\"" latest utf-99 <<:
""".split()


@st.composite
def token_replacements(draw, samples):
    """Draw one of `samples` with one to three tokens replaced by an edge case or by another of its tokens."""
    parts = re.split(rb"([^\s,:\[\]{}]+)", draw(st.sampled_from(samples)))
    for index in draw(st.lists(st.sampled_from(range(1, len(parts), 2)), min_size=1, max_size=3)):
        parts[index] = draw(st.sampled_from(EDGE_CASE_VALUES) | st.sampled_from(parts[1::2]))
    return b"".join(parts)


def mutate_samples(samples):
    return token_replacements(samples) | mutations(samples, st.sampled_from(EDGE_CASE_VALUES) | st.binary(max_size=2))


@pytest.fixture(scope="module")
def load_files(create_project):
    project = create_project()

    def load_files(settings_content, table_content):
        project.write_file("etlcraft.yaml", settings_content)
        project.write_file("tables/one.yaml", table_content)
        return project.load_config()

    return load_files


def test_load_project_accepts_unmutated_samples(load_files):
    assert [len(load_files(SETTINGS, table).tasks) for table in TABLES] == [1] * len(TABLES)


@settings(max_examples=150)
@given(
    st.tuples(mutate_samples([SETTINGS]), st.just(EXTERNAL_TABLE))
    | st.tuples(st.just(SETTINGS), mutate_samples(TABLES))
)
def test_load_project_raises_only_located_definition_errors(load_files, contents):
    try:
        assert len(load_files(*contents).tasks) == 1
    except DefinitionError as error:
        assert all(re.fullmatch(r"(etlcraft|tables/one)\.yaml:\d+", problem.location) for problem in error.problems)
