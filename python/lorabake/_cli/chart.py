"""The change per block, as columns in the terminal and as a picture."""

import io
import math
import warnings
from collections.abc import Sequence

from lorabake._base.errors import LorabakeError
from lorabake._base.terminal import Styled, Terminal
from lorabake._base.text import printable, shortened
from lorabake._tools.inspect.blocks import BlockChange, stacks

_HEIGHT = 4  # lines
_LEVELS = " ▁▂▃▄▅▆▇█"
_ASCII_LEVELS = " ....####"
_MOST_STACKS = 8
_MOST_OTHERS = 6


def _figure(change: float, is_relative: bool) -> str:
    if not is_relative:
        return f"{change:.2g}"
    return f"{change * 100:.2g}%" if change < 0.1 else f"{change:.0%}"


def _title(is_relative: bool) -> str:
    return "Change per block, " + ("relative to the weights" if is_relative else "as root mean square")


def show_chart(blocks: Sequence[BlockChange], is_relative: bool, out: Terminal) -> None:
    """All stacks share one scale, so that they can be compared."""
    series = stacks(blocks)
    peak = max((max(values) for values in series.values()), default=0.0)
    out.line()
    out.line(Styled(_title(is_relative), "bold"))
    for name, values in list(series.items())[:_MOST_STACKS]:
        out.line("  ", name)
        _show_stack(values, peak, _figure(peak, is_relative), out)
    others = sorted((block for block in blocks if block.index is None), key=lambda block: -block.change)
    out.table([[block.stack, _figure(block.change, is_relative)] for block in others[:_MOST_OTHERS]], align="<>")
    hidden = len(others[_MOST_OTHERS:]) + max(len(series) - _MOST_STACKS, 0)
    if hidden:
        out.line("  ", Styled(f"and {hidden} more; --json lists all", "dim"))


def _show_stack(values: Sequence[float], peak: float, top_label: str, out: Terminal) -> None:
    levels = _LEVELS if out.has_unicode else _ASCII_LEVELS
    margin = len(top_label) + 4
    room = max(out.width - margin - 4, 10)
    pitch = min(max(room // len(values), 1), 3)
    # In eighths of a line. Any change at all gets one, to tell it from a block that is left out.
    heights = [max(round(value / peak * _HEIGHT * 8), 1) if value else 0 for value in values]
    for first in range(0, len(values), room // pitch):
        part = heights[first : first + room // pitch]
        for line in reversed(range(_HEIGHT)):
            label = top_label if line == _HEIGHT - 1 else "0" if line == 0 else ""
            cells = (levels[min(max(height - 8 * line, 0), 8)] * max(pitch - 1, 1) for height in part)
            columns = "".join(cell.ljust(pitch) for cell in cells).rstrip()
            out.line(Styled(f"{label:>{margin}} ", "dim"), Styled(columns, "cyan"))
        every = {3: 1, 2: 2, 1: 5}[pitch] * (2 if len(values) > 100 else 1)
        axis = "".join(str(first + index).ljust(every * pitch) for index in range(0, len(part), every))
        out.line(" " * (margin + 1), Styled(axis.rstrip(), "dim"))


def render_png(name: str, blocks: Sequence[BlockChange], is_relative: bool) -> bytes:
    try:
        import matplotlib.figure
    except ImportError:
        raise LorabakeError("unsupported", "--plot needs matplotlib: pip install 'lorabake[plot]'") from None
    # A name is no formula, and must not reach LaTeX, whatever the user's matplotlibrc says.
    with matplotlib.rc_context({"text.usetex": False, "text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return _draw(name, blocks, is_relative)


def _draw(name: str, blocks: Sequence[BlockChange], is_relative: bool) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    series = list(stacks(blocks).items())[:_MOST_STACKS]
    others = sorted((block for block in blocks if block.index is None), key=lambda block: -block.change)[:_MOST_OTHERS]
    panels = series + ([("outside the blocks", [block.change for block in others])] if others else [])
    across = 1 if len(panels) < 4 else 2
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(6 + 3 * across, 0.6 + 2.4 * down), dpi=130, layout="constrained")
    figure.suptitle(f"{_label(name)}\n{_title(is_relative)}")
    for position, (stack, values) in enumerate(panels):
        axes = figure.add_subplot(down, across, position + 1, sharey=figure.axes[0] if position else None)
        axes.bar(range(len(values)), values, color="#2a7f9e", zorder=2)
        axes.set_title(_label(stack), loc="left", fontsize=10)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value * 100:.3g}%" if is_relative else f"{value:.3g}")
        axes.grid(axis="y", color="#e4e4e4")
        axes.spines[["top", "right"]].set_visible(False)
        if position < len(series):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.set_xlim(-0.6, len(values) - 0.4)
        else:
            labels = [_label(block.stack) for block in others]
            axes.set_xticks(range(len(others)), labels, rotation=15, ha="right", fontsize=8)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _label(text: str) -> str:
    return shortened(printable(text), 70)
