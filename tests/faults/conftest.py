from collections import Counter

import pytest

from support import fault_sweep


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    return fault_sweep.build_shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def sweep(shim, record_property):
    def counted(names, **arguments):
        injected = fault_sweep.sweep(shim, names=names, **arguments)
        assert all(injected[name] for name in names), "the shim saw no call to fail"
        record_property("faults", {name: len(calls) for name, calls in injected.items()})
        return injected

    return counted


def pytest_terminal_summary(terminalreporter):
    counts = Counter()
    for report in terminalreporter.stats.get("passed", ()):
        counts.update(dict(report.user_properties).get("faults", {}))
    if counts:
        kinds = ", ".join(f"{name} {count}" for name, count in counts.most_common())
        terminalreporter.write_line(f"{counts.total()} faults injected: {kinds}")
