"""Each `measure_*` function prepares its projects, compares its candidates, and yields Markdown table rows."""
