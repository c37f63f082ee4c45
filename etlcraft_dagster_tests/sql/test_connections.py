import traceback
from contextlib import chdir

import pytest
import sqlalchemy
from click.testing import CliRunner

from etlcraft_dagster.cli import main
from etlcraft_dagster.errors import EtlcraftError
from etlcraft_dagster.sql.connections import DatabaseError, open_engine, open_read_only_session, redact_secrets
from etlcraft_dagster_tests.support.postgres import POSTGRES_PASSWORD, execute_sql
from etlcraft_dagster_tests.support.processes import LOOPBACK, find_free_port

SECRET = "Hunter2"
MALFORMED_URLS = [
    "postgresql://tester@{server}/postgres?password=ab&{secret}=1",
    "postgresql://{server}/postgres?user=a?password={secret}&password=x",
    "postgresql://app%3A{secret}@{server}/postgres?password=x",
    "postgresql://tester:{password}@{server}/postgres;password={secret}",
    "postgresql://tester:{password}@{server}/postgres?sslmode={secret}",
    "postgresql://tester:{password}@{server}/postgres?connect_timeout={secret}",
    "postgresql://tester:{password}@{server}/postgres?options={secret}",
    "postgresql://tester:{password}@{server}/postgres?plugin={secret}",
    "postgresql://tester:a@{secret}@{server}/postgres",
    "postgresql://{loopback}:{secret}/postgres",
    "postgresql+{secret}://{server}/postgres",
    "{secret}://{server}",
    "sqlite://{secret}@{server}/a.db",
    "sqlite:///a.db?timeout={secret}",
    "sqlite:///etlcraft.yaml/app:{secret}/a.db?{secret}=1",
]


def build_url(template, postgres_server):
    server = postgres_server.rpartition("@")[2]
    return template.format(server=server, loopback=LOOPBACK, secret=SECRET, password=POSTGRES_PASSWORD)


def format_exception_chain(error):
    """Return `error` with each cause and context, even a suppressed one, as Dagster stores it."""
    if error is None:
        return ""
    return "".join(
        [*traceback.format_exception_only(error), *map(format_exception_chain, {error.__cause__, error.__context__})]
    )


@pytest.mark.parametrize("template", MALFORMED_URLS)
def test_connection_error_chain_quotes_no_part_of_url(project, postgres_server, template, recwarn):
    url = build_url(template, postgres_server)
    with pytest.raises(EtlcraftError, match=r"^shop: ") as raised, open_engine(url, project.root, "shop") as engine:
        engine.connect()
    output = format_exception_chain(raised.value) + str([str(warning.message) for warning in recwarn])
    assert [part for part in (SECRET, POSTGRES_PASSWORD, LOOPBACK, "tester") if part.lower() in output.lower()] == []


@pytest.mark.parametrize("template", MALFORMED_URLS)
def test_import_etl_craft_prints_no_part_of_url(project, postgres_server, template):
    with chdir(project.root):
        result = CliRunner().invoke(main, ["import", "etl-craft", build_url(template, postgres_server)])
    assert (result.exit_code > 0, "etl-craft's Engine DB" in result.output) == (True, True)
    assert SECRET not in result.output


@pytest.mark.slow
@pytest.mark.parametrize("usage", ["engine_db", "source", "rule", "publish_flags"])
@pytest.mark.parametrize("template", [*MALFORMED_URLS[:3], MALFORMED_URLS[-1]])
def test_failed_url_reaches_neither_output_nor_event_log(project, dagster, postgres_server, capfd, template, usage):
    url = build_url(template, postgres_server)
    settings = {"engine_db": {"engine_db": url}, "publish_flags": {"publish_flags": "shop"}}.get(usage, {})
    project.write_settings(connections={"shop": url}, **settings)
    sources = {
        "source": {"sql": "SELECT 1 AS id", "connection": "shop"},
        "rule": {"external": True, "connection": "shop"},
    }
    rules = [{"name": "has_id", "not_null": "id"}]
    project.define_table("orders", sources.get(usage, {"sql": "SELECT 1 AS id"}), key="id", rules=rules)
    result = dagster.execute_job("pipeline")
    output = repr(dagster.instance.all_logs(result.run_id)) + "".join(capfd.readouterr())
    assert "cannot connect" in output or "cannot be created" in output
    assert SECRET not in output


def test_connection_error_names_known_reason(project, postgres_server):
    urls = {
        "password authentication failed": f"{postgres_server.replace(POSTGRES_PASSWORD, 'wrong')}/postgres",
        "database does not exist": f"{postgres_server}/missing",
        "Connection refused": f"postgresql://{LOOPBACK}:{find_free_port()}/postgres",
    }
    for reason, url in urls.items():
        with pytest.raises(DatabaseError, match=reason), open_engine(url, project.root, "shop") as engine:
            engine.connect()


def test_statement_error_chain_omits_password(project, postgres_url):
    with (
        pytest.raises(DatabaseError, match=r'shop: relation "\*\*\*" does not exist') as raised,
        open_engine(postgres_url, project.root, "shop") as engine,
        engine.connect() as connection,
    ):
        connection.execute(sqlalchemy.text(f'TABLE "{POSTGRES_PASSWORD}"'))
    assert POSTGRES_PASSWORD not in format_exception_chain(raised.value)


@pytest.mark.parametrize("dialect", ["sqlite", "postgres"])
def test_read_only_session_rejects_writes(request, project, dialect):
    url = request.getfixturevalue("postgres_url") if dialect == "postgres" else f"sqlite:///{project.root}/shop.db"
    execute_sql(url, "CREATE TABLE orders AS SELECT '5%' AS discount")
    with (
        open_engine(url, project.root, "shop") as engine,
        pytest.raises(DatabaseError, match=r"read-?only"),
        open_read_only_session(engine, "shop") as connection,
    ):
        assert connection.exec_driver_sql("SELECT * FROM orders WHERE discount LIKE '5%'").all() == [("5%",)]
        connection.exec_driver_sql("DELETE FROM orders")


def test_redact_secrets_replaces_secrets_and_secret_options():
    options = {"access.Key": "a b-longer", "region": "north"}
    assert redact_secrets("a b, a+b, a b-longer, north", ["a b", None], options) == "***, ***, ***, north"
