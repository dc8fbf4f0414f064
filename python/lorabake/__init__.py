"""lorabake."""
