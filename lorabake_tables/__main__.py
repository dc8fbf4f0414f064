"""Writes the tables for the core."""

from lorabake_tables.rows import PATH, generated

PATH.write_bytes(generated().encode())
