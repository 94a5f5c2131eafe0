"""Charts as SVG, from a template: under 1 ms each, and with figures under the pointer."""

import html
import math

from mlflow_conformal.report import style
from mlflow_conformal.report.drawing import Areas, Chart, Layer, Line, Marker, Marks
from mlflow_conformal.report.layout import TEXT_SIZE, Label, Scale, lay_out
from mlflow_conformal.text import showable


def chart_svg(chart: Chart, width: int, plot_height: int, *, heading: tuple[str, ...] = ()) -> str:
    """Return a chart as an SVG that stands alone or inside a page, under the lines of ``heading``."""
    picture = lay_out(chart, width, plot_height, heading)
    parts = [*map(_layer, picture.layers), *map(_text, picture.labels), *_hints(chart, picture.x, picture.y)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{picture.height}" '
        f'viewBox="0 0 {width} {picture.height}" role="img" aria-label="{_escape(chart.description)}" '
        f'font-family="system-ui,Arial,sans-serif" font-size="{TEXT_SIZE}" fill="{style.MUTED}">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )


def _escape(text: str) -> str:
    return html.escape(showable(text))


def _text(label: Label) -> str:
    x, y = (-label.y, label.x) if label.turned else (label.x, label.y)
    look = (
        f' text-anchor="{label.anchor}"' * (label.anchor != "start")
        + f' fill="{label.colour}"' * (label.colour != style.MUTED)
        + f' font-size="{label.size}"' * (label.size != TEXT_SIZE)
        + ' transform="rotate(-90)"' * label.turned
    )
    return f'<text x="{x:.1f}" y="{y:.1f}"{look}>{_escape(label.text)}</text>'


def _layer(layer: Layer) -> str:
    if isinstance(layer, Areas):
        top, bottom = layer.y
        boxes = "".join(
            f"M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}z" for left, right in layer.x
        )
        return f'<path d="{boxes}" fill="{layer.colour}" fill-opacity="{style.AREA_OPACITY}"/>'
    points = list(zip(layer.x.tolist(), layer.y.tolist(), strict=True))
    return _line(layer, points) if isinstance(layer, Line) else _marks(layer, points)


def _line(line: Line, points: list[tuple[float, float]]) -> str:
    steps, pen = [], "M"
    for across, up in points:
        if math.isnan(up):
            pen = "M"
        else:
            steps.append(f"{pen}{across:.1f} {up:.1f}")
            pen = "L"
    dash = f' stroke-dasharray="{line.dash[0]} {line.dash[1]}"' if line.dash else ""
    return (
        f'<path d="{"".join(steps)}" fill="none" stroke="{line.colour}" stroke-width="{line.width}" '
        f'stroke-linejoin="round"{dash}/>'
    )


def _marks(marks: Marks, points: list[tuple[float, float]]) -> str:
    outline = _outline(marks.shape, marks.radius)
    path = "".join(f"M{across:.1f} {up:.1f}{outline}" for across, up in points if not math.isnan(up))
    if marks.hollow:
        return f'<path d="{path}" fill="#fff" stroke="{marks.colour}" stroke-width="1.2"/>'
    return f'<path d="{path}" fill="{marks.colour}"/>'


def _outline(shape: Marker, radius: float) -> str:
    """Return the path of a shape, relative to its centre."""
    r, d = f"{radius:.3g}", f"{2 * radius:.3g}"
    circle = f"m-{r} 0a{r} {r} 0 1 0 {d} 0a{r} {r} 0 1 0 -{d} 0"
    return {
        "down": f"m-{r} -{r}h{d}l-{r} {d}z",
        "up": f"m-{r} {r}h{d}l-{r} -{d}z",
        "cross": f"m-{r} -{r}l{d} {d}m0 -{d}l-{d} {d}",
        "square": f"m-{r} -{r}h{d}v{d}h-{d}z",
    }.get(shape, circle)


def _hints(chart: Chart, x: Scale, y: Scale) -> list[str]:
    if not chart.hints:
        return []
    centres = x([at for at, _ in chart.hints])
    edges = [x.start, *((centres[1:] + centres[:-1]) / 2).tolist(), x.end]
    box = f'y="{y.end}" height="{y.start - y.end}"'
    return [
        '<g class="hints" fill-opacity="0">',
        *(
            f'<rect x="{left:.1f}" width="{max(right - left, 0):.1f}" {box}>'
            f"<title>{_escape(text)}</title></rect>"
            for left, right, (_, text) in zip(edges[:-1], edges[1:], chart.hints, strict=True)
        ),
        "</g>",
    ]
