"""The code location of the project at `ETLCRAFT_PROJECT`, or in the current directory, or in `./data`."""

import gc

gc.disable()  # these modules and objects live as long as the process, so garbage collection would only cost time
try:
    import dagster as dg

    from etlcraft_dagster.config import load_project
    from etlcraft_dagster.orchestration.definitions.builder import build_all_definitions
    from etlcraft_dagster.orchestration.translator import DagsterTranslator

    # DuckDB allows one writing process, so runs that the UI launches from an asset selection use one too.
    defs = dg.Definitions.merge(
        build_all_definitions(DagsterTranslator.from_project(load_project())),
        dg.Definitions(executor=dg.in_process_executor),
    )
    gc.freeze()
finally:
    gc.enable()
