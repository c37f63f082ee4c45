import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from etlcraft_dagster.spark.session import stop_session
from etlcraft_dagster_tests.support.environment import require_module, require_program
from etlcraft_dagster_tests.support.processes import LOOPBACK, find_free_port, is_port_open, start_server


@pytest.fixture(scope="package", autouse=True)
def spark_home():
    pyspark = require_module("pyspark")
    require_program("java")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", LOOPBACK)
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")  # reduces JVM start-up time
        yield Path(pyspark.origin).parent
        stop_session()


def start_spark_server(spark_home, directory, port, class_name, *arguments):
    """Return a context manager that runs the Spark server `class_name`, which listens on `port`."""
    return start_server(
        [spark_home / "bin/spark-class", f"org.apache.spark.deploy.{class_name}", *map(str, arguments)],
        cwd=directory,
        log_path=directory / f"{port}.log",
        is_ready=lambda: is_port_open(port),
        env={"SPARK_HOME": str(spark_home), "PYSPARK_PYTHON": sys.executable},
    )


@pytest.fixture(scope="module")
def cluster(spark_home, tmp_path_factory):
    """Yield the settings and the directory of a standalone cluster with two worker processes."""
    directory, master_port = tmp_path_factory.mktemp("cluster"), find_free_port()
    master_url = f"spark://{LOOPBACK}:{master_port}"
    (properties_path := directory / "spark.conf").write_text("spark.master.rest.enabled false\n")

    def start_daemon(class_name, port, *arguments):
        options = ("--host", LOOPBACK, "--port", port, "--webui-port", 0, "--properties-file", properties_path)
        return start_spark_server(spark_home, directory, port, class_name, *options, *arguments)

    with ExitStack() as stack:
        stack.enter_context(start_daemon("master.Master", master_port))
        for name in ("one", "two"):
            arguments = ("-c", 1, "-m", "1g", "-d", directory / name, master_url)
            stack.enter_context(start_daemon("worker.Worker", find_free_port(), *arguments))
        stack.callback(stop_session)
        require_both_workers = {"spark.cores.max": "2", "spark.scheduler.minRegisteredResourcesRatio": "1"}
        addresses = {"spark.driver.host": LOOPBACK, "spark.driver.bindAddress": LOOPBACK}
        yield {"master": master_url, "conf": addresses | require_both_workers}, directory


@pytest.fixture(scope="module")
def connect_server(spark_home, tmp_path_factory):
    """Yield the settings for a Spark Connect server."""
    directory, port = tmp_path_factory.mktemp("connect"), find_free_port()
    conf = {"connect.grpc.binding.address": LOOPBACK, "connect.grpc.binding.port": port, "ui.enabled": "false"}
    arguments = [argument for name, value in conf.items() for argument in ("--conf", f"spark.{name}={value}")]
    arguments += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "--master", "local[2]"]
    with start_spark_server(spark_home, directory, port, "SparkSubmit", *arguments, "spark-internal"):
        yield {"remote": f"sc://{LOOPBACK}:{port}"}
        stop_session()
