"""Builds the content of input files."""

import io
import json

import xlsxwriter


def build_workbook(**sheets):
    """Return an XLSX file. Each sheet is a list of rows; a cell is a value or (value, number_format)."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        for title, rows in sheets.items():
            sheet = workbook.add_worksheet(title)
            for row_index, cells in enumerate(rows):
                for column_index, cell in enumerate(cells):
                    value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                    if value == "#DIV/0!":
                        sheet.write_formula(row_index, column_index, "=1/0", None, value)
                    else:
                        sheet.write(row_index, column_index, value, workbook.add_format({"num_format": number_format}))
    return buffer.getvalue()


def build_parquet(frame, **options):
    """Return `frame` as a Parquet file. `options` are passed to `write_parquet`."""
    buffer = io.BytesIO()
    frame.write_parquet(buffer, **options)
    return buffer.getvalue()


def build_info_file(total):
    """Return an _INFO control file whose one checkpoint states that the column `amount` sums to `total`."""
    control = {"controlName": "total", "controlType": "aggregatedTotal", "controlCol": "amount", "controlValue": total}
    timestamps = dict.fromkeys(("processStartTime", "processEndTime"), "01-01-2026 08:00:00")
    checkpoint = {"name": "Source", "workflowName": "Source", "order": 1, "controls": [control], **timestamps}
    return json.dumps({"metadata": {"sourceApplication": "till"}, "checkpoints": [checkpoint]})
