"""Flags and waivers as metadata tables. Dagster shows their cells as plain text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

_MAX_EVIDENCE_LENGTH = 300

type Row = Mapping[str, Any]


def build_table(name: str, rows: Sequence[Row]) -> dict[str, Any]:
    """Return the metadata entry `name` with `rows`, or no entry if there are none."""
    if not rows:
        return {}
    records = [
        dg.TableRecord({column: "" if cell is None else str(cell) for column, cell in row.items()}) for row in rows
    ]
    return {name: dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(column) for column in rows[0]]))}


def build_flag_tables(flags: Sequence[Row]) -> dict[str, Any]:
    """Return the tables of the unwaived and of the waived `flags`, which come from `list_rule_flags`."""
    unwaived_rows = [
        {"key": _format_key(flag), "flagged at": _format_time(flag["flagged_at"]), **_describe_evidence(flag)}
        for flag in flags
        if not flag["waived"]
    ]
    waived_rows = [{"key": _format_key(flag), **_describe_waiver(flag)} for flag in flags if flag["waived"]]
    return build_table("unwaived flags", unwaived_rows) | build_table("waived flags", waived_rows)


def build_history_tables(flags: Sequence[Row]) -> dict[str, Any]:
    """Return the tables of `flags`, which come from `read_key_history`, and of their waivers."""
    flag_rows = [
        {
            "rule": flag["rule"],
            "type": flag["type"],
            "flagged at": _format_time(flag["flagged_at"]),
            "cleared at": _format_time(flag["cleared_at"]),
            "status": flag["cleared_reason"] or ("waived" if flag["waived"] else "open"),
            **_describe_evidence(flag),
            "files": ", ".join(flag["source_files"] or ()),
            "sql": flag["sql"],
        }
        for flag in flags
    ]
    waiver_rows = [
        {
            "rule": flag["rule"],
            "waived at": _format_time(waiver["waived_at"]),
            **_describe_waiver(waiver),
            "status": waiver["status"],
            "revoked by": waiver["revoked_by"],
            "revoked because": waiver["revoked_reason"],
        }
        for flag in flags
        for waiver in flag["waivers"] or ()
    ]
    return build_table("flags", flag_rows) | build_table("waivers", waiver_rows)


def _format_key(flag: Row) -> str:
    """Return the key as a YAML scalar, which can be pasted into the config of a job."""
    return json.dumps(flag["key"], ensure_ascii=False)


def _format_time(timestamp: str | None) -> str | None:
    return timestamp and f"{timestamp[:16]} UTC"


def _describe_evidence(flag: Row) -> Row:
    samples = "; ".join(
        ", ".join(f"{column} = {'null' if value is None else value}" for column, value in sample.items())
        for sample in flag["samples"] or ()
    )
    ellipsis = "…" if len(samples) > _MAX_EVIDENCE_LENGTH else ""
    return {"rows": flag["row_count"], "values": samples[:_MAX_EVIDENCE_LENGTH] + ellipsis}


def _describe_waiver(waiver: Row) -> Row:
    return {"waived by": waiver["waived_by"], "reason": waiver["reason"], "until": waiver["until"] or "no end"}
