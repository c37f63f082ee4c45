"""`etlcraft ui`."""

import os
import signal
import socket
import sys
import warnings

import click

_HOST = "127.0.0.1"  # Dagster's UI has no authentication, so other machines must not reach it


@click.command("ui")
@click.option("--port", type=click.IntRange(1, 65535), default=3000, show_default=True, help="The port to listen on.")
def command(port: int) -> None:
    """Start Dagster's UI, and its daemon for the sensors and the schedule."""
    warnings.simplefilter("ignore")

    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.engine_db import EngineDb
    from etlcraft_dagster.errors import DefinitionError
    from etlcraft_dagster.orchestration.instance import DEFINITIONS_MODULE, get_state_directory, open_instance
    from etlcraft_dagster.orchestration.translator import DagsterTranslator
    from etlcraft_dagster.pipeline import prepare_engine_db

    project = load_project()
    DagsterTranslator.from_project(project)  # reports an invalid project here instead of in the UI
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        message = f"Port {port} cannot be used: {os.strerror(error.errno or 0)}."
        raise DefinitionError(message, hint="Choose another with --port.") from None
    with EngineDb(project) as engine_db:
        prepare_engine_db(project, engine_db, on_wait=click.echo)
    os.environ |= {"ETLCRAFT_PROJECT": str(project.root), "PYTHONWARNINGS": "ignore"}
    arguments = ["--module-name", DEFINITIONS_MODULE, "--host", _HOST, "--port", str(port), "--log-level", "warning"]
    with open_instance(project) as instance:
        click.echo(f"Starting Dagster at http://{_HOST}:{port}, which takes a few seconds. Ctrl-C stops it.")
        os.chdir(get_state_directory(instance, "ui"))  # Dagster reads modules and settings from the working directory
        # A shell script's background job ignores SIGINT, and Dagster would then ignore SIGTERM as well.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [sys.executable, "-m", "dagster", "dev", *arguments])
