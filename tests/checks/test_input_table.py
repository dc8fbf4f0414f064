"""The table of inputs on Python's routes: files, and arrays in memory."""

import pytest

from support.input_table import BAD, DOUBTFUL, assert_is_refused, assert_merges, cases


@pytest.mark.parametrize(("row", "route"), cases(BAD, "file", "memory"))
def test_bad_input(tmp_path, row, route):
    assert_is_refused(row, route, tmp_path)


@pytest.mark.parametrize(("row", "route"), cases(DOUBTFUL, "file", "memory"))
def test_doubtful_input(tmp_path, row, route):
    assert_merges(row, route, tmp_path)
