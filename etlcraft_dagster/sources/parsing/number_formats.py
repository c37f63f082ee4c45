"""Normalizes locale-specific number formats."""

import polars as pl

from etlcraft_dagster.casting.series_utils import VALUE, evaluate_expression, mask_values

DECIMAL_SEPARATORS = (".", ",")

_CURRENCY_SYMBOL = r"[A-Z]{0,3}\p{Sc}|CHF|EUR|GBP|USD|kr\.?|zł|Kč"
_MIN_SHORTENED_INTEGER = 10**11
_ASCII_EQUIVALENTS = {
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}", "-"),
    **dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}", " "),
    **{chr(ord(character) + 0xFEE0): character for character in "0123456789.,"},  # full width
}


def normalize_numbers(strings: pl.Series, decimal_separator: str) -> pl.Series:
    """Return each number with a decimal point, and no grouping or currency symbol. Any other string becomes null."""
    grouping = "," if decimal_separator == "." else "."
    integer = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:(?: [0-9]{{3}})+|(?:[{grouping}][0-9]{{3}})+)"
    if decimal_separator == ".":
        integer += r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # lakhs and crores
    number = rf"^[+-]?(?:{integer})(?:[{decimal_separator}][0-9]*)?(?:[eE][+-]?[0-9]+)?$"
    if strings.str.contains(r"[^0-9.,-]|-$").any():
        strings = strings.str.strip_chars().str.replace_many(_ASCII_EQUIVALENTS)
        if strings.str.contains(_CURRENCY_SYMBOL).any():
            symbol = f" *(?:{_CURRENCY_SYMBOL}) *"
            strings = strings.str.replace(f"^([-+(]?){symbol}|{symbol}([-)]?)$", "${1}${2}")
        strings = strings.str.replace(r"^\((.+)\)$|^(.+)-$", "-${1}${2}")
    digits = VALUE.str.replace_many([" ", grouping, decimal_separator], ["", "", "."])
    return evaluate_expression(strings, pl.when(VALUE.str.contains(number), VALUE.str.contains("[0-9]")).then(digits))


def list_currency_symbols(numbers: pl.Series) -> list[str]:
    """Return the distinct currency symbols in the strings `numbers`, sorted."""
    symbols = numbers.filter(numbers.str.contains(_CURRENCY_SYMBOL)).str.extract(_CURRENCY_SYMBOL, 0)
    return symbols.unique().sort().to_list()


def mask_shortened_integers(strings: pl.Series, integers: pl.Series) -> pl.Series:
    """Return `integers`, with null where Excel saved a long id as 1.23457E+15 and dropped its other digits."""
    if (integers.max() or 0) < _MIN_SHORTENED_INTEGER:  # type: ignore[operator]
        return integers
    return mask_values(integers, ~strings.str.contains(r"[.,][0-9]{1,5}E\+1[1-8]$").fill_null(False))
