"""Reads from a workbook's XML what calamine does not report: formulas, number formats and the sheet's extent."""

import re
import zipfile
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import polars as pl
from lxml import etree

from etlcraft_dagster.errors import DataError
from etlcraft_dagster.sources import limits

_CHUNK_BYTES = 2**20
_CELL_PARTS = re.compile(r"xl/(worksheets/[^/]+|sharedstrings\.xml|media/.*|pivotcache/.*|calcchain\.xml)")
_BUILT_IN_FORMATS = {"22": "m/d/yy h:mm"}
_OPTIONAL_TAGS = ("f", "mergeCells")
_PARSER_OPTIONS = {"resolve_entities": False, "huge_tree": True}


class WorkbookXml:
    """The XML parts of the xlsx file `archive`. Creating it checks their decompressed size."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._parts = {part.filename.replace("\\", "/").lower(): part for part in archive.infolist()}
        sizes = {name: part.file_size for name, part in self._parts.items()}
        style_bytes = sum(size for name, size in sizes.items() if not _CELL_PARTS.fullmatch(name))
        for size, limit in (
            (sum(sizes.values()), limits.MAX_WORKBOOK_BYTES),
            (style_bytes, limits.MAX_WORKBOOK_STYLE_BYTES),
        ):
            if size > limit:
                message = f"decompressed, it exceeds the limit of {limit // 2**20:,} MiB."
                raise DataError(message, hint="Save the sheet as CSV.")
        self._end_tags: dict[str, set[str]] = {}
        self._workbook = self._parse_part("xl/workbook.xml")
        targets = {link.get("Id"): link.get("Target") for link in self._parse_part("xl/_rels/workbook.xml.rels")}
        self._sheet_parts = {
            sheet.get("name"): targets[sheet.xpath("string(@*[local-name() = 'id'])")].lower().removeprefix("/")
            for sheet in self._workbook.iterfind("{*}sheets/{*}sheet")
        }

    @cached_property
    def number_formats(self) -> dict[int, str]:
        """The custom and date-time number formats, by style index."""
        if "xl/styles.xml" not in self._parts:
            return {}
        styles = self._parse_part("xl/styles.xml")
        custom = {item.get("numFmtId"): item.get("formatCode") for item in styles.iterfind("{*}numFmts/{*}numFmt")}
        codes, ids = _BUILT_IN_FORMATS | custom, (item.get("numFmtId") for item in styles.iterfind("{*}cellXfs/{*}xf"))
        return {index: codes[format_id] for index, format_id in enumerate(ids) if format_id in codes}

    def has_option(self, element: str, attribute: str) -> bool:
        """Return whether the boolean `attribute` of the workbook's `element` is set."""
        return any(item.get(attribute) in ("1", "true") for item in self._workbook.iterfind(f"{{*}}{element}"))

    def may_have_element(self, sheet_name: str, tag: str) -> bool:
        """Return False only if the sheet has no end tag `tag`. This is much faster than parsing it."""
        if sheet_name not in self._end_tags:
            self._end_tags[sheet_name] = set()
            with self._open_sheet(sheet_name) as stream:
                while chunk := stream.read(_CHUNK_BYTES) + stream.peek(16)[:16]:
                    self._end_tags[sheet_name].update(name for name in _OPTIONAL_TAGS if f"{name}>".encode() in chunk)
        return tag in self._end_tags[sheet_name]

    def check_extent(self, sheet_name: str) -> None:
        """Raise `DataError` if the sheet spans too many cells, as calamine would abort the process."""
        with self._open_sheet(sheet_name) as stream:
            _, element = next(
                etree.iterparse(stream, ("start",), tag=("{*}dimension", "{*}sheetData"), **_PARSER_OPTIONS)
            )
        # The stated extent is optional, and also covers cells that have only a format.
        stated_count = _count_cells(_parse_references(element.get("ref", "A1").split(":")))
        is_bounded = 1 < stated_count <= limits.MAX_SHEET_CELLS
        if not is_bounded and _count_cells(self.find_cells(sheet_name, "[*][last()]")) > limits.MAX_SHEET_CELLS:
            message = f"sheet '{sheet_name}' exceeds the limit of {limits.MAX_SHEET_CELLS:,} cells."
            raise DataError(message, hint="Delete the cells far outside the table, or save the sheet as CSV.")

    def check_formulas(self, sheet_name: str) -> None:
        """Raise `DataError` for a formula without a calculated result, which calamine reads as empty or 0."""
        if not self.may_have_element(sheet_name, "f"):
            return
        is_missing = "not(x:v) or (x:v = '' and not(@t = 'str'))"
        if self.has_option("calcPr", "fullCalcOnLoad"):
            is_missing += " or x:v = '0'"
        for reference in self.find_cells(sheet_name, f"[x:f][{is_missing}][not(x:is)]")["reference"].head(1):
            message = f"the formula in cell {reference} was never calculated."
            raise DataError(message, hint="Open the workbook in a spreadsheet program, recalculate it and save it.")

    def find_cells(self, sheet_name: str, predicates: str, field: str = "@r") -> pl.DataFrame:
        """Return the `reference`, `row`, `column` and `field` of the cells that match the XPath `predicates`.

        Empty `predicates` match no cell.
        """
        references: list[str] = []
        fields: list[str] = []
        for rows in self._read_row_chunks(sheet_name) if predicates else ():
            options = {"namespaces": {"x": etree.QName(rows).namespace}, "smart_strings": False}
            references += (matches := rows.xpath(f"x:row/x:c{predicates}/@r", **options))
            fields += (
                matches if field == "@r" or not matches else rows.xpath(f"x:row/x:c{predicates}/{field}", **options)
            )
        return _parse_references(references).with_columns(field=pl.Series(fields, dtype=pl.String))

    def _read_row_chunks(self, sheet_name: str) -> Iterator[Any]:
        """Yield `sheetData` elements that each hold the next complete rows, in which every cell has a reference."""
        parser, sheet_data, row_number = etree.XMLPullParser(("start",), tag="{*}sheetData", **_PARSER_OPTIONS), None, 0
        with self._open_sheet(sheet_name) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                parser.feed(chunk)
                sheet_data = next((element for _, element in parser.read_events()), sheet_data)
                if sheet_data is not None:
                    rows = etree.Element(sheet_data.tag, nsmap=sheet_data.nsmap)
                    rows.extend(sheet_data[: -1 if stream.peek(1) else None])
                    if rows.xpath("boolean(*/*[not(@r)])"):
                        _add_references(rows, row_number)
                    row_number = int(rows[-1].get("r", row_number + len(rows))) if len(rows) else row_number
                    yield rows

    def _open_sheet(self, sheet_name: str) -> Any:
        return self._archive.open(self._parts[f"xl/{self._sheet_parts[sheet_name].removeprefix('xl/')}"])

    def _parse_part(self, name: str) -> Any:
        return etree.fromstring(self._archive.read(self._parts[name]), etree.XMLParser(**_PARSER_OPTIONS))


def format_reference(row_index: int, column_index: int) -> str:
    """Return the reference of a cell, such as `B3` for the indices 2 and 1."""
    prefix = format_reference(0, column_index // 26 - 1)[:-1] if column_index >= 26 else ""
    return f"{prefix}{chr(ord('A') + column_index % 26)}{row_index + 1}"


def _add_references(rows: Any, row_number: int) -> None:
    """Set the optional `r` attribute of the cells in `rows`, which follow the row `row_number`."""
    for row in rows:
        row_number, column_index = int(row.get("r", row_number + 1)), -1
        row.set("r", str(row_number))
        for cell in row:
            column_index = _parse_column(cell.get("r").rstrip("0123456789")) if cell.get("r") else column_index + 1
            cell.set("r", format_reference(row_number - 1, column_index))


def _parse_column(letters: str) -> int:
    return sum(26**power * (ord(letter) - ord("A") + 1) for power, letter in enumerate(reversed(letters.upper()))) - 1


def _parse_references(references: list[str]) -> pl.DataFrame:
    strings = pl.Series("reference", references, dtype=pl.String).str.replace_all("$", "", literal=True)
    letters = strings.str.strip_chars_end("0123456789")
    columns = letters.replace_strict({name: _parse_column(name) for name in letters.unique()}, return_dtype=pl.Int64)
    return strings.to_frame().with_columns(
        row=strings.str.extract("([0-9]+)").cast(pl.Int64) - 1, column=columns.cast(pl.Int64)
    )


def _count_cells(cells: pl.DataFrame) -> int:
    """Return the number of cells from A1 to the last row and column of `cells`."""
    return cells.select((pl.col("row").max() + 1) * (pl.col("column").max() + 1)).item() or 0
