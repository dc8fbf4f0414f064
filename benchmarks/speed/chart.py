"""One line for each workload, with a mark for the floor, for lorabake and for each peer."""

from pathlib import Path

from .peers import BOTH, EXPORT, LOOP, PEFT, QUANTIZE
from .results import Results

FLOOR, OURS = "floor", "lorabake"
_MARKS = {
    FLOOR: {"marker": "|", "color": "#222222", "s": 150, "zorder": 4},
    OURS: {"marker": "o", "color": "#0072b2", "s": 55},
    EXPORT: {"marker": "s", "color": "#e69f00"},
    BOTH: {"marker": "D", "color": "#d55e00"},
    QUANTIZE: {"marker": "v", "color": "#777777"},
    PEFT: {"marker": "^", "color": "#009e73"},
    LOOP: {"marker": "X", "color": "#cc79a7"},
}


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = list(results.rows.values())
    times = [
        {FLOOR: row.floor, OURS: row.lorabake.seconds} | {peer: measure.seconds for peer, measure in row.peers.items()}
        for row in rows
    ]
    figure = Figure((8, 1.4 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for tool, style in _MARKS.items():
        if points := [(seconds[tool], line) for line, seconds in enumerate(times) if tool in seconds]:
            axes.scatter(*zip(*points, strict=True), label=tool, **({"zorder": 3} | style))
    axes.set(xscale="log", xlabel="seconds", ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})
