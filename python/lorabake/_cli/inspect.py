"""`lorabake inspect`."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from lorabake._base.errors import LorabakeError
from lorabake._base.terminal import Styled, Terminal, Text, large_number, percentage, size
from lorabake._base.text import counted, shortened
from lorabake._cli import inputs
from lorabake._cli.chart import render_png, show_chart
from lorabake._cli.console import EXIT_FAILURE, Console
from lorabake._cli.report_tables import headings, show_unmatched
from lorabake._output.staging import write_safely
from lorabake._tools.inspect import AdapterFacts, ModelFacts, inspect
from lorabake._tools.inspect.adapter import Fit
from lorabake._tools.inspect.blocks import BlockChange

_LONGEST_FACT = 200
_MOST_VALUES = 4


def run(flags: Namespace, console: Console) -> int:
    if flags.plot and Path(flags.plot).suffix.lower() != ".png":
        raise LorabakeError("invalid_argument", f"--plot writes a PNG, so its name must end in .png: {flags.plot}")
    facts = inspect(flags.path, inputs.optional_models(flags), flags.name_map)
    if flags.plot:
        _write_plot(facts, Path(flags.plot), flags.overwrite)
    console.result(asdict(facts))
    if console.wants_summary:
        if isinstance(facts, ModelFacts):
            _show_model(facts, console.out, console.verbose)
        else:
            _show_adapter(facts, console.out, console.verbose)
    if isinstance(facts, AdapterFacts) and facts.fit and facts.fit.problem:
        console.complain(facts.fit.problem)
        return EXIT_FAILURE
    return 0


def _chart_data(facts: AdapterFacts) -> tuple[list[BlockChange], bool]:
    """The blocks, and whether their changes are relative to a model's weights."""
    return (facts.fit.blocks, True) if facts.fit and facts.fit.blocks else (facts.blocks, False)


def _write_plot(facts: AdapterFacts | ModelFacts, path: Path, overwrite: bool) -> None:
    if isinstance(facts, ModelFacts):
        raise LorabakeError("invalid_file", f"--plot draws an adapter's change, and {facts.path} is a model.")
    blocks, is_relative = _chart_data(facts)
    if not blocks:
        message = f"There is nothing to plot: the change that {facts.name} makes can only be measured on its model."
        raise LorabakeError("unsupported", f"{message} Give that with -m.")
    picture = render_png(facts.name, blocks, is_relative)
    with write_safely(path, overwrite=overwrite, inputs=[Path(facts.path)]) as file:
        file.write(picture)


def _show_facts(facts: Mapping[str, str | None], out: Terminal) -> None:
    out.table([[Styled(label, "dim"), shortened(text, _LONGEST_FACT)] for label, text in facts.items() if text])


def _show_model(model: ModelFacts, out: Terminal, verbose: bool) -> None:
    weights, data_bytes = (sum(getattr(share, field) for share in model.types) for field in ("weights", "bytes"))
    bits = f", {8 * data_bytes / weights:.3g} bits each" if weights else ""
    out.line(Styled(model.name, "bold"), f": a model, {size(model.bytes)}")
    facts = {
        "format": model.format + (f", in {model.files} files" if model.files > 1 else ""),
        "family": model.family,
        "parts": ", ".join(model.components) if len(model.components) > 1 else None,
        "weights": f"{large_number(weights)} in {counted(len(model.tensors), 'tensor')}{bits}",
        "merged in": ", ".join(map(_merged_adapter, model.merged)),
    }
    _show_facts(facts, out)
    out.line()
    rows = [headings("type", "tensors", "weights", "size", "")]
    for share in model.types:
        bar = Styled(out.bar(share.bytes / max(data_bytes, 1), 30).rstrip(), "cyan")
        rows.append([share.type, f"{share.tensors:,}", large_number(share.weights), size(share.bytes), bar])
    out.table(rows, align="<>>>")
    if verbose:
        out.line()
        out.table([[tensor.name, tensor.type, str(list(tensor.shape))] for tensor in model.tensors])


def _merged_adapter(record: Mapping[str, object]) -> str:
    return f"{record.get('name')} at strength {str(record.get('strength')).removesuffix('.0')}"


def _show_adapter(adapter: AdapterFacts, out: Terminal, verbose: bool) -> None:
    out.line(Styled(adapter.name, "bold"), f": an adapter, {size(adapter.bytes)}")
    scales = _tally(module.scale for module in adapter.modules)
    facts = {
        "format": f"{adapter.format}, {', '.join(share.type for share in adapter.types)}",
        "family": adapter.family,
        "made by": adapter.trainer,
        "made for": adapter.declared_base,
        "algorithm": ", ".join(f"{name} on {counted(count, 'module')}" for name, count in adapter.algorithms.items()),
        "rank": _tally(module.rank for module in adapter.modules),
        "scale": scales and f"{scales}; source: {', '.join(adapter.scale_sources) or 'none'}",
        "trigger words": ", ".join(adapter.trigger_words),
        "frequent tags": ", ".join(adapter.frequent_tags),
    }
    _show_facts(facts | adapter.training, out)
    blocks, is_relative = _chart_data(adapter)
    if blocks:
        show_chart(blocks, is_relative, out)
    if verbose:
        out.line()
        rows = [[m.name, m.algorithm or "-", *map(_number, (m.rank, m.scale, m.change))] for m in adapter.modules]
        out.table([headings("module", "algorithm", "rank", "scale", "change"), *rows], align="<<>>>")
    if adapter.fit:
        _show_fit(adapter.fit, out, verbose)


def _show_fit(fit: Fit, out: Terminal, verbose: bool) -> None:
    verdict = Styled("Fits ", "green") if fit.fits else Styled("Does not fit ", "red")
    out.line()
    out.line(verdict, Styled(fit.model_name, "bold"), f" ({fit.family})" if fit.family else "")
    prefix = "{}: " if len({tensor.role for tensor in fit.tensors}) > 1 else ""
    rows: list[list[Text]]
    if verbose:
        rows = [[prefix.format(one.role) + one.name, one.type, percentage(one.change, 2)] for one in fit.tensors]
    else:
        kinds = Counter(prefix.format(one.role) + re.sub(r"\.\d+\.", ".*.", one.name) for one in fit.tensors)
        rows = [[kind, counted(count, "tensor"), ""] for kind, count in kinds.most_common(16)]
        if len(kinds) > len(rows):
            rows.append([Styled(f"and {len(kinds) - len(rows)} more kinds; -v lists all", "dim"), "", ""])
    out.table(rows, align="<>>")
    show_unmatched(fit.unmatched, out, verbose)


def _tally(values: Iterable[float | None]) -> str:
    """The one value, or each with its count, or a range where there are many."""
    counts = Counter(value for value in values if value is not None)
    if len(counts) > _MOST_VALUES:
        return f"{_number(min(counts))} to {_number(max(counts))}"
    return ", ".join(
        _number(value) + (f" in {counted(count, 'module')}" if len(counts) > 1 else "")
        for value, count in counts.most_common()
    )


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
