"""Suggests a key and a few rules that hold for the samples."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import polars as pl

from etlcraft_dagster.config.audit_columns import ERR_COL
from etlcraft_dagster.sql.identifiers import quote_identifier

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|[ug]uid)$|^id[\W_])|[a-z](I[dD]|Key)$")

_SERIAL_NAME = re.compile(r"(?i:(^|[\W_])(no|nr|num|number|code|ref|reference|sku)\.?$)|[a-z](No|Number|Code)$|#$")
_AMOUNT_NAME = re.compile(r"amount|price|cost|quantity|qty|total|weight|distance", re.IGNORECASE)
_MAX_KEY_COLUMNS = 3
_MAX_ACCEPTED_VALUES = 6
_MIN_ROWS_PER_VALUE = 10
_MAX_COLUMNS_PER_RULE_TYPE = 2


def infer_key(table_name: str, sample: pl.DataFrame, read_batches: Callable[[], Iterable[pl.DataFrame]]) -> list[str]:
    """Return the likeliest columns that identify each row of `read_batches`, whose first batch is `sample`."""
    names = [values.name for values in sample if _is_key_type(values.dtype) and not values.has_nulls()]
    entity = re.escape(re.sub("(ies|y|e?s|e)$", "", table_name.split("_")[-1]))
    primary = [name for name in names if re.fullmatch(rf"(?i)_?id|{entity}(y|e|ies|e?s)?[\W_]?(id|no|number)", name)]
    named = [*primary, *filter(ID_NAME.search, names), *filter(_SERIAL_NAME.search, names)]
    # Any column of a small sample may be unique by coincidence, so only likely names and leading columns are tried.
    pairs = [(first, second) for first in (named or names)[:1] for second in names[:5] if second != first]
    pairs.sort(key=lambda pair: sample[pair[1]].n_unique())
    candidates = [*zip(named), *(pairs if primary else ()), *zip(names[:1]), *pairs, tuple(names[:_MAX_KEY_COLUMNS])]
    keys = map(list, filter(None, dict.fromkeys(candidates)))
    return next((key for key in keys if _is_unique(key, [sample]) and _is_unique(key, read_batches())), [])


def suggest_rules(sample: pl.DataFrame, key: list[str]) -> list[dict[str, Any]]:
    """Return the definitions of rules that `sample` does not violate."""
    columns = [values for values in sample if values.name not in (*key, ERR_COL) and values.count()]
    rules: list[dict[str, Any]] = [{"name": "key_is_unique", "unique": key}] if key else []
    if complete := [values.name for values in columns if not values.has_nulls()][:_MAX_COLUMNS_PER_RULE_TYPE]:
        rules.append({"name": "is_complete", "type": "INCOMPLETE", "not_null": complete})
    amounts = [values for values in columns if values.dtype.is_numeric() and _AMOUNT_NAME.search(values.name)]
    for name in [values.name for values in amounts if (values >= 0).all()][:_MAX_COLUMNS_PER_RULE_TYPE]:
        rules.append({"name": f"{name}_is_not_negative", "broken_when": f"t.{quote_identifier(name)} < 0"})
    max_count = min(_MAX_ACCEPTED_VALUES, sample.height // _MIN_ROWS_PER_VALUE)
    categories = [values.drop_nulls().unique().sort() for values in columns if values.dtype == pl.String]
    for values in [values for values in categories if 1 < len(values) <= max_count][:_MAX_COLUMNS_PER_RULE_TYPE]:
        accepted = {"column": values.name, "values": values.to_list()}
        rules.append({"name": f"{values.name}_is_known", "accepted_values": accepted})
    if sample.height:
        rules.append({"name": "has_usual_volume", "row_count": {"per": "file", "min": 1, "max_change": "50%"}})
        rules.append({"name": "arrives_daily", "freshness": {"max_age": "26h"}})
    return rules


def _is_key_type(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or dtype in (pl.String, pl.Date, pl.Datetime) or getattr(dtype, "scale", None) == 0


def _is_unique(key: list[str], batches: Iterable[pl.DataFrame]) -> bool:
    """Return whether every row of `batches` has a distinct `key` with no null."""
    hashes = []
    for batch in batches:
        if any(name not in batch or batch[name].has_nulls() for name in key):
            return False
        hashes.append(batch[key].hash_rows())
    return bool(pl.concat(hashes).is_unique().all())
