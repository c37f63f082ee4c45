"""Manages this process's Spark session, which prints nothing to the terminal."""

import logging
import os
import re
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from etlcraft_dagster.config import Project
from etlcraft_dagster.config.models.settings import Spark
from etlcraft_dagster.errors import EtlcraftError, build_missing_extra_error, raise_without_context
from etlcraft_dagster.spark.parquet_view import get_output_directory
from etlcraft_dagster.sql.connections import describe_connection_failure, redact_secrets

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

LOG_FILE = "driver.log"

# Results depend on these settings, so they override the user's.
_REQUIRED_CONF = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.timestampType": "TIMESTAMP_NTZ",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.caseSensitive": "false",
    "spark.sql.decimalOperations.allowPrecisionLoss": "false",
    "spark.sql.parser.escapedStringLiterals": "false",
    "spark.sql.variable.substitute": "false",
    "spark.sql.parquet.datetimeRebaseModeInRead": "CORRECTED",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
}
_QUIET_CONF = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false", "spark.log.level": "WARN"}
_LOOPBACK_CONF = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
_LAUNCH_CONF_PREFIXES = ("spark.driver.", "spark.jars", "spark.master")
_MAX_CONNECT_RETRIES = 6  # about 20 seconds; the default retries an unreachable server for ten minutes
_MAX_REASON_LENGTH = 400

_logger = logging.getLogger(__name__)
_lock = threading.Lock()
_active_session: "tuple[Spark, SparkSession] | None" = None


class SparkError(EtlcraftError):
    """Spark could not be reached, or a job failed."""


@contextmanager
def open_spark_session(project: Project) -> Iterator["SparkSession"]:
    """Yield the session for the settings of `project`, and convert Spark's errors in the block to `SparkError`."""
    if not find_spec("pyspark"):
        raise build_missing_extra_error("spark", "'engine: spark'")
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield _get_session(project)
    except (PySparkException, Py4JError, ConnectionError) as error:
        raise_without_context(_convert_error(error, project))


def stop_session() -> None:
    """Stop the active session, if there is one."""
    global _active_session
    if _active_session:
        (_, session), _active_session = _active_session, None
        with suppress(Exception):  # its JVM may have exited
            session.stop()


def _get_session(project: Project) -> "SparkSession":
    global _active_session
    settings = project.settings.spark
    get_output_directory(project).mkdir(parents=True, exist_ok=True)
    with _lock:
        if _active_session and (_active_session[0] != settings or _reset_if_jvm_exited()):
            stop_session()
        if not _active_session:
            warnings.filterwarnings("ignore", module="pyspark")
            for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger", "py4j", "py4j.clientserver"):
                _disable_logger(name)
            conf = {name: value.get_secret_value() for name, value in settings.conf.items()} | _REQUIRED_CONF
            url = settings.remote.get_secret_value() if settings.remote else None
            _active_session = settings, _connect_session(url, conf) if url else _launch_session(project, conf)
        return _active_session[1]


def _reset_if_jvm_exited() -> bool:
    """Return whether the JVM has exited, as it does when out of memory, and if so let PySpark launch another."""
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    gateway: Any = SparkContext._gateway
    if not gateway or not gateway.proc or gateway.proc.poll() is None:
        return False
    SparkContext._gateway = SparkContext._jvm = SparkContext._active_spark_context = None
    SparkSession._instantiatedSession = SparkSession._activeSession = None
    return True


def _disable_logger(name: str) -> None:
    from pyspark.logger import PySparkLogger

    (logging.getLogger if name.startswith("py4j") else PySparkLogger.getLogger)(name).disabled = True


def _connect_session(url: str, conf: dict[str, str]) -> "SparkSession":
    from pyspark.errors import AnalysisException
    from pyspark.sql.connect.client.retries import DefaultPolicy
    from pyspark.sql.connect.session import SparkSession

    try:
        session: Any = SparkSession(connection=url)
        session.client.set_retry_policies([DefaultPolicy(max_retries=_MAX_CONNECT_RETRIES)])
        session.conf.get("spark.sql.session.timeZone")
    except Exception as error:  # its message may quote any part of the URL
        hint = "Check the server, and that 'spark.remote' is sc://host:port or sc://host:port/;token=TOKEN."
        raise_without_context(SparkError(f"Spark Connect: {describe_connection_failure(error)}", hint=hint))
    for name, value in conf.items():
        try:
            session.conf.set(name, value)
        except AnalysisException as error:
            if not (error.getCondition() or "").startswith("CANNOT_MODIFY"):
                raise
            _logger.warning("'%s' in 'spark.conf' is ignored: the Spark Connect server sets it at its start.", name)
    return session  # type: ignore[no-any-return]


def _launch_session(project: Project, conf: dict[str, str]) -> "SparkSession":
    from pyspark import SparkConf, SparkContext
    from pyspark.java_gateway import launch_gateway
    from pyspark.sql import SparkSession

    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise SparkError(
            "'engine: spark' needs Java 17 or later.", hint="Install it, and add it to PATH or set JAVA_HOME."
        )
    master = project.settings.spark.master or "local[*]"
    conf = _QUIET_CONF | (_LOOPBACK_CONF if master.startswith("local") else {}) | {"spark.master": master} | conf
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    gateway = SparkContext._gateway
    if not gateway:
        # Other users can read the JVM's command line, so all remaining settings go through the gateway.
        launch_settings = [(name, value) for name, value in conf.items() if name.startswith(_LAUNCH_CONF_PREFIXES)]
        launch_conf = SparkConf(loadDefaults=False).setAll(launch_settings)
        with (get_output_directory(project) / LOG_FILE).open("w") as log:
            gateway = launch_gateway(launch_conf, {"stdout": log, "stderr": log})  # type: ignore[no-untyped-call]
    interrupt_handler = signal.getsignal(signal.SIGINT)
    try:
        context = SparkContext(
            appName="etlcraft", conf=SparkConf(_jvm=gateway.jvm).setAll(list(conf.items())), gateway=gateway
        )
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, interrupt_handler)
    return SparkSession(context)


def _convert_error(error: Exception, project: Project) -> SparkError:
    """Return the root cause in the stack trace of `error`, without secrets."""
    settings = project.settings.spark
    lines = [line.strip() for line in str(error).splitlines()]
    causes = [line for line in lines if re.match(r"(Caused by: |: )?[\w.]*(Exception|Error): |\[[A-Z_.]+\]", line)]
    reason = re.sub(r"^(Caused by: |: )", "", (causes or lines or [type(error).__name__])[-1 if causes else 0])
    url = settings.remote.get_secret_value() if settings.remote else settings.master or ""
    url_parts = [] if url.startswith("local") else [url, *re.findall(r"[^:/;=@?&,]{3,}", url.partition(":")[2])]
    reason = redact_secrets(
        reason, url_parts, {name: value.get_secret_value() for name, value in settings.conf.items()}
    )
    log = "the Spark Connect server's log" if settings.remote else f"{settings.path}/{LOG_FILE}"
    message = f"Spark failed: {reason[:_MAX_REASON_LENGTH].rstrip('.')}."
    return SparkError(message, hint=f"See {log}, and 'spark' in etlcraft.yaml.")
