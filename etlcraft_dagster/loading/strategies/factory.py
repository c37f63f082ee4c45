"""Maps each value of `load` to its strategy."""

from etlcraft_dagster.loading.models import LoadContext
from etlcraft_dagster.loading.strategies.append import Append
from etlcraft_dagster.loading.strategies.base import LoadStrategy
from etlcraft_dagster.loading.strategies.overwrite import Overwrite
from etlcraft_dagster.loading.strategies.scd import Scd1, Scd2

_STRATEGIES: dict[str, type[LoadStrategy]] = {"overwrite": Overwrite, "append": Append, "scd1": Scd1, "scd2": Scd2}


def create_strategy(context: LoadContext, load_mode: str | None = None) -> LoadStrategy:
    """Return the strategy for `load_mode`, which defaults to the table's current mode."""
    return _STRATEGIES[load_mode or context.table.load](context)
