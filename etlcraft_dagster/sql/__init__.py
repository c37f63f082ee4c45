"""SQL identifiers, literals, parsing, execution and connections, independent of any project."""
