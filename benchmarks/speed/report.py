"""The results as Markdown tables."""

from collections.abc import Iterable, Sequence

from .results import Results

MEGABYTE = 1e6


def figure(value: float) -> str:
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f}"


def _memory(peak_bytes: int) -> str:
    return f"{peak_bytes / MEGABYTE:,.0f} MB"


def _table(title: str, columns: str, rows: Iterable[Sequence[str]]) -> str:
    heads = columns.split(" | ")
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"### {title}\n", f"| {columns} |", "|---" * len(heads) + "|", *lines]) if lines else ""


def _machine(results: Results) -> str:
    machine = results.machine
    library, peak = max(machine["multiply_adds"].items(), key=lambda item: item[1])
    return (
        f"{machine['processor']}, {machine['cores']} cores, `{machine['kernels']}` kernels. "
        f"Peak: {figure(peak / 1e9)} billion f32 multiply-adds a second ({library})."
    )


def _floors(results: Results) -> str:
    columns = "Workload | Model | lorabake | Copy | Product | Against the floor | Peak memory | Kept"
    rows = (
        (
            row.title,
            f"{row.model_bytes / 1e9:.2f} GB",
            f"{figure(row.lorabake.seconds)} s" + (" (one run)" if len(row.runs) == 1 else ""),
            f"{figure(row.copy.seconds)} s",
            f"{figure(row.product_seconds)} s",
            f"{figure(row.over_floor)}×",
            _memory(row.lorabake.peak_bytes),
            f"{row.kept:.3f}",
        )
        for row in results.rows.values()
    )
    return _table("Against the floor", columns, rows)


def _peers(results: Results) -> str:
    rows = (
        (row.title, peer, f"{figure(seconds)} s", f"{figure(row.lead_over(peer))}×", _memory(peak), note)
        for row in results.rows.values()
        for peer, (seconds, peak, note) in row.peers.items()
    )
    return _table("Against other tools", "Workload | Tool | Time | lorabake's lead | Peak memory | Note", rows)


def _start_up(results: Results) -> str:
    names = {
        "numpy": "`python -c 'import numpy'`",
        "version": "`lorabake --version`",
        "dry_run": "A dry run on the model with 150,000 tokens",
    }
    rows = ((names[name], f"{1000 * seconds:.0f} ms") for name, seconds in results.start_up.items())
    return _table("Start-up", "Command | Time", rows)


def markdown(results: Results) -> str:
    sections = [section(results) for section in (_machine, _floors, _peers, _start_up)]
    sections += [f"**{name} failed.** {message}" for name, message in results.failures.items()]
    return "\n\n".join(filter(None, sections))
