"""Connects to other databases through SQLAlchemy, and keeps their URLs and secrets out of every message."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import sqlalchemy
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError, SQLAlchemyError

from etlcraft_dagster.errors import DefinitionError, EtlcraftError, build_missing_extra_error, raise_without_context

_SQLITE_BUSY_TIMEOUT_SECONDS = 60
_POSTGRES_CONNECT_TIMEOUT_SECONDS = "20"
_POSTGRES_DRIVER = "postgresql+psycopg"
_SECRET_NAME = re.compile("pass|pwd|secret|token|key|odbc_connect", re.IGNORECASE)
_URL_HINT = "Write postgresql://user:password@host/database. In a password, write @ as %40, / as %2F and & as %26."
# A driver's connection error quotes the URL, and in a malformed URL any part can hold the password. So only these
# phrases of it are shown.
_CONNECTION_FAILURE = re.compile(
    r"(password )?authentication failed|no password supplied|access denied|permission denied|no pg_hba.conf entry"
    r"|\b(role|database)(?= \".*\" does not exist)|does not exist|connection refused|timeout expired|timed out"
    r"|failed to resolve host|(network is |host is )unreachable|no route to host|invalid connection option"
    r"|too many (clients|connections)|system is (starting up|shutting down)|server closed the connection"
    r"|server does not support SSL|certificate verify failed|unable to open database file",
    re.IGNORECASE,
)
_READ_ONLY_STATEMENTS = {
    # The settings fix the string format of values and keys, and plan a streamed query for all of its rows.
    "postgresql": """SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY;
        SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO'; SET LOCAL extra_float_digits = 3;
        SET LOCAL standard_conforming_strings = on; SET LOCAL cursor_tuple_fraction = 1""",
    "sqlite": "PRAGMA query_only = ON",
}


class DatabaseError(EtlcraftError):
    """Another database was unreachable, or rejected a statement."""


@contextmanager
def open_engine(url: str, root: Path, display_name: str) -> Iterator[sqlalchemy.Engine]:
    """Yield an engine for `url`, and raise SQLAlchemy's errors in the block as `DatabaseError`."""
    engine = create_engine(url, root, display_name)
    try:
        with translate_database_errors(engine.url, display_name):
            yield engine
    finally:
        engine.dispose()


@contextmanager
def open_read_only_session(engine: sqlalchemy.Engine, display_name: str) -> Iterator[sqlalchemy.Connection]:
    """Yield a connection of `engine` that is read-only on SQLite and PostgreSQL. Errors become `DatabaseError`."""
    with translate_database_errors(engine.url, display_name), engine.connect() as connection:
        connection.execution_options(no_parameters=True)  # % and :name in the user's SQL are not placeholders
        if statement := _READ_ONLY_STATEMENTS.get(engine.name):
            connection.exec_driver_sql(statement)
        yield connection


def create_engine(url: str, root: Path, display_name: str, **options: Any) -> sqlalchemy.Engine:
    """Return an unconnected engine for `url`, whose connection errors quote no part of `url`."""
    parsed_url = parse_database_url(url, root, display_name)
    arguments = {"timeout": _SQLITE_BUSY_TIMEOUT_SECONDS} if parsed_url.get_backend_name() == "sqlite" else {}
    warnings.filterwarnings("ignore", "Query string argument")  # this warning of SQLAlchemy quotes the URL
    try:
        engine = sqlalchemy.create_engine(parsed_url, connect_args=arguments, hide_parameters=True, **options)
    except (ImportError, NoSuchModuleError) as error:
        if isinstance(error, ImportError) and parsed_url.drivername == _POSTGRES_DRIVER:
            raise_without_context(build_missing_extra_error("postgres", display_name))
        message = "the SQLAlchemy driver or plugin that the URL names is not installed."
        raise_without_context(DefinitionError(message, location=display_name, hint="Install it, or fix the URL."))
    except Exception:  # each dialect parses its own options
        raise_without_context(DefinitionError("the driver rejects the URL.", location=display_name, hint=_URL_HINT))

    @sqlalchemy.event.listens_for(engine, "do_connect")
    def connect_driver(dialect: sqlalchemy.Dialect, _: object, args: list[Any], kwargs: dict[str, Any]) -> object:
        try:
            return dialect.connect(*args, **kwargs)
        except Exception as error:
            message = describe_connection_failure(error)
        # Raised outside of the handler, so that the driver's error is not its context.
        hint = "Check the server and the URL, which is not shown because it may hold a password."
        raise DatabaseError(message, location=display_name, hint=hint)

    return engine


def describe_connection_failure(error: Exception) -> str:
    """Return a message with only the known phrases of `error`, so that it has no part of a URL."""
    phrases = dict.fromkeys(match[0] for match in _CONNECTION_FAILURE.finditer(str(error)))
    return f"cannot connect: {' '.join(phrases) or type(error).__name__}."


def parse_database_url(url: str, root: Path, display_name: str) -> sqlalchemy.URL:
    """Parse `url`, with psycopg as PostgreSQL's driver and a SQLite path relative to `root`."""
    parsed_url = None
    with suppress(ArgumentError, ValueError):
        parsed_url = sqlalchemy.make_url(url)
    # An unescaped @ would turn the end of the password into a host name, which would be sent to DNS.
    if parsed_url is None or "@" in f"{parsed_url.host}{parsed_url.database if parsed_url.password else ''}":
        raise DefinitionError("this is not a database URL.", location=display_name, hint=_URL_HINT)
    if parsed_url.drivername in ("postgres", "postgresql", _POSTGRES_DRIVER):
        query = {"connect_timeout": _POSTGRES_CONNECT_TIMEOUT_SECONDS, **parsed_url.query}
        return parsed_url.set(drivername=_POSTGRES_DRIVER, query=query)
    if parsed_url.get_backend_name() == "sqlite" and parsed_url.database and "uri" not in parsed_url.query:
        return parsed_url.set(database=str(root / parsed_url.database))
    return parsed_url


@contextmanager
def translate_database_errors(url: sqlalchemy.URL, display_name: str) -> Iterator[None]:
    """Raise SQLAlchemy's errors in the block as a `DatabaseError` at `display_name`, without the secrets of `url`."""
    try:
        yield
    except SQLAlchemyError as error:
        message = str(error.orig if isinstance(error, DBAPIError) else error).partition("\nLINE ")[0]
        message = redact_secrets(message, [url.password], url.query)
        raise_without_context(DatabaseError(" ".join(message.split()), location=display_name))


def redact_secrets(message: str, secrets: Iterable[str | None], options: Mapping[str, object]) -> str:
    """Return `message` with `***` for each of `secrets`, and for each value of `options` named like a secret."""
    values = [*secrets, *(str(value) for name, value in options.items() if _SECRET_NAME.search(name))]
    for value in sorted(filter(None, values), key=len, reverse=True):
        message = message.replace(value, "***").replace(quote_plus(value), "***")
    return message
