"""The `expression` rule: evaluates row-wise SQL on Polars series, and reports the rows on which it fails."""
