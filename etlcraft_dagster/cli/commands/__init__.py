"""One module per subcommand. Each imports its implementation only when called, so that `--help` is fast."""
