"""Real signals at random moments. support/signal_storm.py has what must hold after each."""

import pytest

from support.signal_storm import storm


@pytest.mark.parametrize(
    ("entry", "count", "outcomes"),
    [
        ("in_place", 1000, {"base", "merged"}),
        ("switch", 500, {"as before", "base", "switched"}),
        ("switch_from_file", 500, {"as before", "base", "switched"}),
    ],
)
def test_a_thousand_signals_leave_what_is_reported(tmp_path, record_property, entry, count, outcomes):
    seen = storm(tmp_path, entry, count)
    assert (set(seen), sum(seen.values())) == (outcomes, count)
    record_property("faults", {"signal in memory": count})
