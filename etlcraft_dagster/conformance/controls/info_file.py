"""Reads and writes Atum's `_INFO` control files."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import groupby
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from etlcraft_dagster.errors import DataError

_SOFTWARE = "etlcraft-dagster"
_CONTROL_FIELDS = ("controlName", "controlType", "controlCol", "controlValue")


class Measure(NamedTuple):
    """The value of one control at one checkpoint."""

    checkpoint: str
    order: int
    control: str
    type: str
    column: str
    value: str
    expected: str | None


class _InfoModel(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel, coerce_numbers_to_str=True, defer_build=True)


class ExpectedControl(_InfoModel):
    control_name: str
    control_type: str
    control_col: str = "*"
    control_value: str


class _Checkpoint(_InfoModel):
    order: int = Field(gt=-(2**31), lt=2**31)
    controls: tuple[ExpectedControl, ...] | None = None


class _InfoDocument(_InfoModel):
    metadata: dict[str, Any] = Field(default_factory=dict)
    checkpoints: tuple[_Checkpoint, ...]


@dataclass(frozen=True)
class ControlFile:
    display_name: str
    controls: tuple[ExpectedControl, ...]
    """The controls of the checkpoint with the highest `order`."""
    last_order: int
    content: bytes


def read_control_file(content: bytes, display_name: str) -> ControlFile:
    """Parse `content`. Invalid content raises `DataError` at `display_name`, and no other exception."""
    try:
        raw_document = _parse_json(content)
        json.dumps(raw_document, ensure_ascii=False).encode()  # rejects lone surrogates, which cannot be stored
        document = _InfoDocument.model_validate(raw_document)
    except ValidationError as error:
        detail = error.errors()[0]
        field_path = ".".join(map(str, detail["loc"])) or "the document"
        reason = f"{field_path}: {'this must be a JSON object' if detail['type'] == 'model_type' else detail['msg']}"
    except json.JSONDecodeError as error:
        reason = f"it is not valid JSON at line {error.lineno}: {error.msg}"
    except UnicodeError:
        reason = "it is not UTF-8"
    except (RecursionError, ValueError):
        reason = "it is nested too deeply, or has a number with thousands of digits"
    else:
        last = max(reversed(document.checkpoints), key=lambda item: item.order, default=_Checkpoint(order=0))
        return ControlFile(display_name, last.controls or (), last.order, content)
    raise DataError(f"invalid Atum control file ({reason}).", location=display_name, hint="Replace it, or remove it.")


def format_info_file(measures: Iterable[Measure], *, data_filename: str, incoming: ControlFile | None = None) -> str:
    """Return an `_INFO` document with the content of `incoming`, followed by the checkpoints of `measures`."""
    now = datetime.now(UTC)
    document = _parse_json(incoming.content) if incoming else {}
    defaults = {
        "sourceApplication": _SOFTWARE,
        "country": "",
        "historyType": "Snapshot",
        "sourceType": "Golden",
        "version": 1,
        "informationDate": f"{now:%d-%m-%Y}",
        "additionalInfo": {},
    }
    document["metadata"] = {**defaults, **document.get("metadata", {}), "dataFilename": data_filename}
    groups = groupby(measures, key=lambda measure: (measure.checkpoint, measure.order))
    document["checkpoints"] = document.get("checkpoints", []) + [
        {
            "name": name,
            "software": _SOFTWARE,
            "version": version(_SOFTWARE),
            **dict.fromkeys(("processStartTime", "processEndTime"), f"{now:%d-%m-%Y %H:%M:%S %z}"),
            "workflowName": name.partition(" ")[0],
            "order": order,
            "controls": [
                dict(zip(_CONTROL_FIELDS, (measure.control, measure.type, measure.column, measure.value), strict=True))
                for measure in group
            ],
        }
        for order, ((name, _), group) in enumerate(groups, start=(incoming.last_order if incoming else 0) + 1)
    ]
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def _parse_json(content: bytes) -> Any:
    """Parse `content`, keeping fractional numbers as strings, since a total may have more digits than a float."""
    return json.loads(content, parse_float=str, parse_constant=str)
