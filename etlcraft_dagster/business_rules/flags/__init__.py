"""What users do with flags: list, export and waive them, and exclude their rows."""
