"""Adapters applied to weights that a Python program holds in memory.

`arrays` finds the bytes of one array, `models` makes a model of many and of the `facts` given with them, and `sharing`
deals with those that overlap. `merge` plans and runs one merge. `in_place` does that once; `switcher` does it again
and again, from the base that `pristine` keeps and with the work that `preparation` remembers.
"""
