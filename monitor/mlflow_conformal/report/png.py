"""Charts as PNG, the only kind of picture that a description can show. matplotlib paints their SVG."""

import io
import re
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from mlflow_conformal.report import style
from mlflow_conformal.report.coverage_chart import coverage_chart
from mlflow_conformal.report.curves import reliability_chart, verdict_meaning, why_no_curve
from mlflow_conformal.report.drawing import Axis, Chart
from mlflow_conformal.report.svg import TEXT_SIZE, chart_svg
from mlflow_conformal.report.trends import Timeline
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.text import abridge, when

_ZOOM = 1.25
_ANCHORS = {"start": 0, "middle": 0.5, "end": 1}
_NOTHING = Chart("", Axis(0, 1, []), Axis(0, 1, []), [])


def coverage_png(view: SeriesView) -> bytes:
    """Return coverage over time, with the healthy band, the intervals and the spells of alerts."""
    rate = view.reference.promise.rate
    title = f"{rate.title()} of {abridge(view.title, 50)}"
    if not view.windows:
        return chart_png(_NOTHING, heading=(title, f"No window has closed yet, so {rate} is unknown."))
    as_of = f"As of {when(view.as_of, view.timezone, clock=True, short=True)} {view.timezone}"
    return chart_png(coverage_chart(Timeline.of(view)), heading=(title, as_of))


def reliability_png(report: Report) -> bytes:
    """Return the reliability curve over that at calibration, with counts, intervals and the verdict."""
    chart, heading = reliability_chart(report), ("Reliability", why_no_curve(report))
    if chart.footer:
        verdict = report.verdict
        heading = f"Reliability: {verdict}", verdict_meaning(verdict, report.reference.task)
    return chart_png(chart, 460, 300, heading=heading)


def chart_png(
    chart: Chart, width: int = 616, plot_height: int = 180, *, heading: Sequence[str] = ()
) -> bytes:
    """Return a chart under the lines of ``heading``, a quarter larger than its SVG."""
    from matplotlib.backends.backend_agg import RendererAgg
    from matplotlib.image import imsave

    if not all(map(style.can_draw, [*heading, *(layer.label for layer in chart.legend)])):
        heading = [*heading, style.NO_FONT]
    svg = ElementTree.fromstring(chart_svg(chart, width, plot_height, heading=heading))
    # A figure would take three times as long, and follow the caller's style.
    size = round(_ZOOM * width), round(_ZOOM * int(svg.attrib["height"]))
    canvas = RendererAgg(*size, _ZOOM * 72)  # type: ignore[no-untyped-call]
    pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    pixels.fill(255)
    for path in svg.iterfind("{*}path"):
        _paint_path(canvas, path)
    for text in svg.iterfind("{*}text"):
        _paint_text(canvas, text)
    imsave(buffer := io.BytesIO(), pixels, format="png", origin="upper", **style.PNG_SETTINGS)
    return buffer.getvalue()


def _paint_path(canvas: Any, element: ElementTree.Element) -> None:
    from matplotlib.colors import to_rgba
    from matplotlib.path import Path
    from matplotlib.transforms import Affine2D

    steps = re.findall(r"([ML])(\S+) ([^ML]+)", element.attrib["d"])
    points = np.array([step[1:] for step in steps], float).reshape(-1, 2)
    path = Path(points, [Path.MOVETO if pen == "M" else Path.LINETO for pen, *_ in steps])
    pen = canvas.new_gc()
    pen.set_snap(False)
    pen.set_foreground(element.get("stroke", "none"))
    pen.set_linewidth(float(element.get("stroke-width", 1)))
    pen.set_capstyle(element.get("stroke-linecap", "butt"))
    if dash := element.get("stroke-dasharray"):
        pen.set_dashes(0, [float(length) for length in dash.split()])
    fill = to_rgba(element.get("fill", "none"), float(element.get("fill-opacity", 1)))
    canvas.draw_path(pen, path, Affine2D().scale(_ZOOM, -_ZOOM).translate(0, canvas.height), fill)


def _paint_text(canvas: Any, element: ElementTree.Element) -> None:
    text = style.drawable(element.text or "")
    # This face is wider than those of browsers, for which the layout is made.
    font = style.font_for(text, 0.94 * float(element.get("font-size", TEXT_SIZE)))
    length = canvas.get_text_width_height_descent(text, font, False)[0]
    x = _ZOOM * float(element.attrib["x"]) - length * _ANCHORS[element.attrib["text-anchor"]]
    y = _ZOOM * float(element.attrib["y"])
    pen = canvas.new_gc()
    pen.set_foreground(element.get("fill", style.MUTED))
    is_turned = "transform" in element.attrib
    canvas.draw_text(pen, *((y, -x) if is_turned else (x, y)), text, font, 90 * is_turned)
