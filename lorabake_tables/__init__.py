"""What lorabake knows of model families and trainers, as plain data. It is no part of the wheel.

The core reads it from csrc/tables/rows.inc. After a change here, write that file again: `python -m lorabake_tables`.
Regular expressions are in Python's syntax.
"""
