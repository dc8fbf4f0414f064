"""The results as a Markdown table and as a plot."""

from math import log10
from statistics import mean

from .routes import AUTO, AUTO_IMATRIX, CALIBRATED, FLOAT_ROUTE, NEAREST, ROUTES, Route

# (model, adapter, type, measure) -> route -> one score for each seed
Key = tuple[str, str, str, str]
Results = dict[Key, dict[Route, list[float]]]

COLOURS = {NEAREST: "#999", FLOAT_ROUTE: "#e69f00", AUTO: "#0072b2", AUTO_IMATRIX: "#009e73", CALIBRATED: "#cc79a7"}
LEFT, WIDTH, TOP, LINE = 250, 440, 60, 16


def table(results: Results) -> str:
    routes = [route for route in ROUTES if any(route in row for row in results.values())]
    heading = ["Model", "Adapter", "Type", "Measure", *(route.title for route in routes)]
    lines = [heading, ["---"] * len(heading)]
    lines += [[*key, *(_summary(row.get(route, [])) for route in routes)] for key, row in results.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: Results) -> str:
    """A dot for each main route on a line for each cell. The axis is logarithmic in what is lost."""
    rows = {", ".join(labels): row for (*labels, measure), row in results.items() if measure == "effect kept"}
    bottom = TOP + LINE * len(rows)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for index, route in enumerate(COLOURS):
        x = LEFT + 110 * (index - 1)
        parts += [_dot(x, 16, route), _text(x + 8, 16, route.title.replace("`", ""), "start")]
    parts.append(_text(LEFT - 20, TOP - 18, "Effect kept", "end"))
    for kept in (0, 0.5, 0.9, 0.99, 0.999):
        parts.append(f'<path d="M{_x(kept)} {TOP - 8}V{bottom}" stroke="#ccc"/>')
        parts.append(_text(_x(kept), TOP - 18, str(kept), "middle"))
    for index, (title, row) in enumerate(rows.items()):
        y = TOP + LINE * index
        parts.append(f'<path d="M{LEFT} {y}h{WIDTH}" stroke="#eee"/>')
        parts.append(_text(LEFT - 20, y, title, "end"))
        parts += [_dot(_x(mean(scores)), y, route) for route, scores in row.items() if route in COLOURS]
    size = f'width="{LEFT + WIDTH + 20}" height="{bottom + 8}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _spread(scores: list[float]) -> float:
    return (max(scores) - min(scores)) / 2


def _summary(scores: list[float]) -> str:
    if not scores:
        return ""
    digits = 1 if isinstance(scores[0], int) else 4 if mean(scores) > 0.99 else 3
    spread = f" ± {_spread(scores):.{digits}f}" if len(scores) > 1 else ""
    return f"{mean(scores):.{digits}f}{spread}"


def _x(kept: float) -> int:
    """Four decades of loss; anything worse than the plain base is drawn at 0."""
    return round(LEFT - WIDTH / 4 * log10(min(max(1 - kept, 1e-4), 1)))


def _dot(x: int, y: int, route: Route) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4" fill="{COLOURS[route]}" fill-opacity="0.85"/>'


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y + 4}" font-size="11" text-anchor="{anchor}">{text}</text>'
