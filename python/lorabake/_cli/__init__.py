"""The `lorabake` command: one more client of the API."""
