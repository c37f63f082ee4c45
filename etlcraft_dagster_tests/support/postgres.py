"""Fixtures for a PostgreSQL server on loopback, which is started once per session."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from uuid import uuid4

import pytest
import sqlalchemy

from etlcraft_dagster_tests.support.environment import require_module, require_program
from etlcraft_dagster_tests.support.processes import LOOPBACK, find_free_port

POSTGRES_PASSWORD = "s3cret-of-the-tests"


@pytest.fixture(scope="session")
def postgres_server():
    """Yield the server's URL, without a database name."""
    require_module("psycopg")
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    bin_directory = require_program("initdb", *debian_paths).parent
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root.
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(POSTGRES_PASSWORD)
        if user:
            shutil.chown(directory, user)

        def run_program(program, *arguments):
            command = [bin_directory / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        authentication = ("-U", "tester", "--pwfile=password", "--auth=scram-sha-256")
        run_program("initdb", *authentication, "--encoding=UTF8", "--no-sync")
        run_program("pg_ctl", "start", "-l", "log", "-o", f"-h {LOOPBACK} -p {port} -k {directory} -c fsync=off")
        yield f"postgresql+psycopg://tester:{POSTGRES_PASSWORD}@{LOOPBACK}:{port}"
        run_program("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def postgres_url(postgres_server):
    """Return the URL of a new, empty database."""
    name = f"test_{uuid4().hex}"
    execute_sql(f"{postgres_server}/postgres", f"CREATE DATABASE {name}")
    return f"{postgres_server}/{name}"


def execute_sql(url, sql):
    """Execute `sql` verbatim in the database at the SQLAlchemy `url`, and return its rows, or None if it has none."""
    engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        result = connection.execution_options(no_parameters=True).exec_driver_sql(sql)
        return [tuple(row) for row in result] if result.returns_rows else None
