"""A few dozen real signals at random moments. `pytest --faults` sends two thousand."""

import signal

import pytest

from support.signal_storm import storm


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no setitimer")
@pytest.mark.parametrize("entry", ["in_place", "switch"])
def test_signals_leave_what_is_reported(tmp_path, entry):
    assert sum(storm(tmp_path, entry, 40).values()) == 40
