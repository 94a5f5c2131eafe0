"""Charts as PNG, the only kind of picture that a description can show.

Pillow paints them, since importing matplotlib's figures would add half a second to every job.
"""

import io
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from mlflow_conformal.report import style
from mlflow_conformal.report.coverage_chart import coverage_chart
from mlflow_conformal.report.curves import reliability_chart, verdict_meaning, why_no_curve
from mlflow_conformal.report.drawing import Areas, Axis, Chart, Line, Marks
from mlflow_conformal.report.layout import Label, lay_out
from mlflow_conformal.report.trends import Timeline
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.text import abridge, when

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageDraw import ImageDraw
    from PIL.ImageFont import FreeTypeFont

# Pillow does not smooth edges, so a picture is painted at twice its size, and then halved.
_ZOOM = 2 * 1.25
_ANCHORS = {"start": "ls", "middle": "ms", "end": "rs"}
_NOTHING = Chart("", Axis(0, 1, []), Axis(0, 1, []), [])


def coverage_png(view: SeriesView) -> bytes:
    """Return coverage over time, with the healthy band, the intervals and the spells of alerts."""
    title = f"Coverage of {abridge(view.title, 50)}"
    if not view.windows:
        return chart_png(_NOTHING, heading=(title, "No window has closed yet, so coverage is unknown."))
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
    from PIL import Image, ImageDraw

    picture = lay_out(chart, width, plot_height, heading)
    image = Image.new("RGB", (round(width * _ZOOM), round(picture.height * _ZOOM)), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    for layer in picture.layers:
        if isinstance(layer, Areas):
            _areas(pen, layer)
        elif isinstance(layer, Line):
            _line(pen, layer)
        else:
            _marks(pen, layer)
    for label in picture.labels:
        _label(image, pen, label)
    buffer = io.BytesIO()
    image.reduce(2).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _areas(pen: "ImageDraw", areas: Areas) -> None:
    top, bottom = sorted(areas.y)
    fill = f"{areas.colour}{round(255 * style.AREA_OPACITY):02x}"
    for left, right in areas.x:
        pen.rectangle([_ZOOM * edge for edge in (left, top, right, bottom)], fill)


def _line(pen: "ImageDraw", line: Line) -> None:
    points = np.column_stack([line.x, line.y])
    for piece in np.split(points, np.flatnonzero(np.isnan(line.y))):
        if len(known := piece[~np.isnan(piece[:, 1])]) > 1:
            for stroke in _dashes(known, *line.dash) if line.dash else [known]:
                pen.line((_ZOOM * stroke).ravel().tolist(), line.colour, round(_ZOOM * line.width + 0.1))


def _dashes(points: Floats, on: float, off: float) -> Floats:
    along = np.append(0, np.hypot(*np.diff(points, axis=0).T).cumsum())
    ends = np.arange(0, along[-1], on + off)[:, None] + [0, on]
    return np.stack([np.interp(ends, along, each) for each in points.T], axis=2)


def _marks(pen: "ImageDraw", marks: Marks) -> None:
    r, edge = _ZOOM * marks.radius, 3
    fill = "white" if marks.hollow else marks.colour
    for x, y in (_ZOOM * np.column_stack([marks.x, marks.y])[~np.isnan(marks.y)]).tolist():
        box = x - r, y - r, x + r, y + r
        if marks.shape in ("down", "up"):
            tip = r if marks.shape == "down" else -r
            pen.polygon([x - r, y - tip, x + r, y - tip, x, y + tip], fill)
        elif marks.shape == "cross":
            pen.line(box, marks.colour, edge)
            pen.line((x - r, y + r, x + r, y - r), marks.colour, edge)
        else:
            (pen.rectangle if marks.shape == "square" else pen.ellipse)(box, fill, marks.colour, edge)


def _label(image: "Image", pen: "ImageDraw", label: Label) -> None:
    from PIL import Image, ImageDraw

    x, y, font = round(_ZOOM * label.x), round(_ZOOM * label.y), _font(label.size)
    text = style.drawable(label.text)
    if not label.turned:
        pen.text((x, y), text, label.colour, font, _ANCHORS[label.anchor])
        return
    length, height = round(font.getlength(text)), round(font.size)
    strip = Image.new("L", (length, 2 * height))
    ImageDraw.Draw(strip).text((0, height), text, 255, font, "ls")
    image.paste(label.colour, (x - height, y - length // 2), strip.rotate(90, expand=True))


@cache
def _font(size: int) -> "FreeTypeFont":
    from PIL import ImageFont

    # This face is wider than those of browsers, for which the layout is made.
    return ImageFont.truetype(style.font_file(), 0.94 * _ZOOM * size, layout_engine=ImageFont.Layout.BASIC)
