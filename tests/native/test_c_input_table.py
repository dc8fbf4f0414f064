"""The table of inputs on the C library's routes: a model's file, and tensors that the app describes."""

import pytest

from support.input_table import BAD, DOUBTFUL, assert_is_refused, assert_merges, cases


@pytest.mark.parametrize(("row", "route"), cases(BAD, "c_file", "c_memory"))
def test_bad_input(tmp_path, library, row, route):
    assert_is_refused(row, route, tmp_path, library)


@pytest.mark.parametrize(("row", "route"), cases(DOUBTFUL, "c_file", "c_memory"))
def test_doubtful_input(tmp_path, library, row, route):
    assert_merges(row, route, tmp_path, library)
