import io
import logging
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import matplotlib
import matplotlib.style
import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from PIL import Image

from mlflow_conformal import names
from mlflow_conformal.report import style, trends
from mlflow_conformal.report.chart import Axis, Chart, Line, Marks, chart_svg
from mlflow_conformal.report.pictures import coverage_png, reliability_chart, reliability_png, reliability_svg
from mlflow_conformal.report.trends import Timeline, coverage_chart
from mlflow_conformal.report.view import window_name
from mlflow_conformal.stats.metrics.evaluation import Report, label_metrics
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from tests.support import views

# An older matplotlib trips deprecations in pyparsing as it is imported.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning", "ignore:.* deprecated")


def coverage_layers(view):
    chart = coverage_chart(Timeline.of(view))
    return chart, {layer.label: layer for layer in chart.legend}


def day(number):
    return (views.FIRST_DAY + number * views.DAY).timestamp()


def recent_report(view):
    return Report(view.recent, view.reference)


def pixels(png, colour):
    image = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
    return int((image == tuple(bytes.fromhex(colour[1:]))).all(axis=2).sum())


def with_figures(view, *figures):
    """Return a view whose windows have these states, and cover so many of so many rows."""
    tallies = [Summary(total=Tally(rows, rows, covered)) for _, covered, rows in figures]
    windows = [
        replace(window, state=state, metrics=label_metrics(summary, view.reference))
        for window, (state, *_), summary in zip(view.windows, figures, tallies, strict=False)
    ]
    return replace(view, windows=windows)


def test_a_mark_describes_its_own_window_whatever_the_alarm_says():
    figures = [("ok", 759, 1000), ("under", 890, 1000), ("under", 147, 168), ("ok", 970, 1000)]
    view = with_figures(views.healthy_view(), *figures, ("pending", 640, 1000), ("insufficient", 7, 8))
    _, layers = coverage_layers(view)
    marks = {label: layer for label, layer in layers.items() if isinstance(layer, Marks)}
    assert {label: (each.shape, *each.x, *each.y) for label, each in marks.items()} == {
        "Too low": ("down", day(0.5), 0.759),
        "In the band": ("dot", day(1.5), 0.89),
        "Could be chance": ("dot", day(2.5), 0.875),
        "Too high": ("up", day(3.5), 0.97),
        "Pending": ("ring", day(4.5), 0.64),
        "Too few labels": ("cross", day(5.5), 0.875),
    }
    assert layers["Healthy band"].y == (0.88, 0.92) and layers["Target 90%"].y.tolist() == [0.9, 0.9]


def test_an_excluded_window_is_neither_judged_nor_fitted_on_the_scale():
    view = with_figures(views.healthy_view(), ("ok", 900, 1000), ("excluded", 100, 1000))
    chart, layers = coverage_layers(
        replace(view, windows=[view.windows[0], replace(view.windows[1], excluded=True)])
    )
    assert chart.y.low > 0.8 and "Too low" not in layers and layers["Excluded"].x.tolist() == [day(1.5)]


def test_the_steps_of_mlflow_s_charts_stand_under_their_windows():
    chart, _ = coverage_layers(views.ODDITIES["gaps"](views.troubled_view()))
    assert chart.footer == [(day(0.5), "0"), (day(20.5), "20"), (day(50.5), "50")]


def test_a_segment_s_alert_is_drawn_with_that_segment_s_coverage():
    view = views.troubled_view()
    _, layers = coverage_layers(replace(view, alerts=[each for each in view.alerts if each.segment]))
    assert layers["Alert"].x == [(day(46), day(60))]
    assert layers["Only region=EU"].y[50] == view.windows[50].metrics["segment region/EU"]


def test_what_was_served_is_drawn_beside_what_would_have_been():
    view, more = views.healthy_view(), {names.ADAPT_FROZEN_COVERAGE: 0.6, names.ADAPT_WIDTH_RATIO: 2.0}
    view = replace(view, windows=[replace(each, metrics=each.metrics | more) for each in view.windows])
    chart, layers = coverage_layers(view)
    assert set(layers["Without correction"].y) == {0.6} and chart.y.low < 0.6
    widths = {each.label: each for each in trends.width_chart(Timeline.of(view)).legend}
    assert widths["Without correction"].y[0] == view.windows[0].metrics[names.WIDTH] / 2


def test_only_alerts_about_all_rows_and_that_measure_are_shaded():
    view = views.troubled_view()
    others = [views.alert_of("width_drift", since=3, until=5), views.alert_of(since=-9, until=-2)]
    view = replace(view, alerts=[*view.alerts, *others, views.alert_of("coverage_over", since=-1, until=1)])
    layers = coverage_layers(view)[1]
    assert sorted([*layers["Alert"].x, *layers["Alert: too high"].x]) == [
        (day(0), day(1)),
        (day(15), day(20)),
        (day(45), day(60)),
    ]
    assert (day(0), day(1)) in layers["Alert: too high"].x
    assert trends.width_chart(Timeline.of(view)).layers[0].x == [(day(3), day(5))]


def test_a_wild_provisional_figure_does_not_flatten_the_scale():
    view = views.healthy_view()
    wild = replace(view.windows[-1], state="pending", metrics={names.COVERAGE: 0.1})
    chart, layers = coverage_layers(replace(view, windows=[*view.windows[:-1], wild]))
    assert chart.y.low > 0.75 and chart.y.ticks[-1] == (layers["Pending"].y[0], "n/a")


def test_provisional_scores_are_not_drawn_but_widths_are():
    timeline = Timeline.of(views.troubled_view())
    counts = [
        [len(layer.x) for layer in make(timeline).layers if isinstance(layer, Marks)]
        for make in (trends.score_chart, trends.width_chart)
    ]
    assert counts == [[56], [60]]


def test_a_line_breaks_where_windows_are_missing():
    view = views.healthy_view()
    timeline = Timeline.of(replace(view, windows=[view.windows[step] for step in (0, 1, 3, 4)]))
    np.testing.assert_array_equal(timeline.joined(np.arange(4.0))[1], [0, 1, np.nan, 2, 3])


def test_windows_without_time_are_placed_by_step():
    chart, layers = coverage_layers(views.ODDITIES["no time"](views.troubled_view()))
    assert (chart.x.label, [text for _, text in chart.x.ticks]) == (
        "Step",
        ["0", "10", "20", "30", "40", "50"],
    )
    assert layers["Alert"].x == [(14.5, 19.5), (44.5, 56.5)]


@pytest.mark.parametrize(
    ("start", "hours", "zone", "labels"),
    [
        ("2025-10-25T22:00Z", 5, "Europe/Paris", ["26 Oct", "01:00", "02:00", "03:00", "04:00"]),
        ("2025-03-29T23:00Z", 5, "Europe/Paris", ["30 Mar", "01:00", "03:00", "04:00", "05:00", "06:00"]),
        ("2025-06-01T18:30Z", 120, "Asia/Kolkata", ["2 Jun", "3 Jun", "4 Jun", "5 Jun", "6 Jun", "7 Jun"]),
        ("2025-09-15T00:00Z", 3_600, "UTC", ["Oct 2025", "Nov", "Dec", "Jan 2026", "Feb"]),
        ("2001-06-01T00:00Z", 180_000, "UTC", [f"Jan {year}" for year in range(2004, 2021, 4)]),
    ],
)
def test_ticks_follow_the_calendar_of_the_zone(start, hours, zone, labels):
    view, start = views.healthy_view(), datetime.fromisoformat(start)
    window = replace(view.windows[0], start=start, end=start + timedelta(hours=hours))
    axis = Timeline.of(replace(view, windows=[window], timezone=zone)).axis
    assert [text for _, text in axis.ticks] == labels


@pytest.mark.parametrize(
    ("hours", "zone", "name"),
    [
        (24, "UTC", "1 Apr 2025"),
        (168, "UTC", "1 to 7 Apr 2025"),
        (1, "Europe/Paris", "1 Apr 2025, 02:00 to 03:00"),
        (24, "Europe/Paris", "1 Apr 2025, 02:00 to 2 Apr 2025, 02:00"),
    ],
)
def test_a_window_is_named_by_the_time_it_covers(hours, zone, name):
    window = replace(
        views.healthy_view().windows[0], end=datetime(2025, 4, 1, tzinfo=UTC) + timedelta(hours=hours)
    )
    assert window_name(window, zone) == name


def test_svg_maps_values_to_pixels_and_lifts_the_pen_at_a_gap():
    line = Line(np.arange(5.0), np.array([0, 1, np.nan, 0.5, 0]), "#123456")
    svg = chart_svg(Chart("x", Axis(0, 4, []), Axis(0, 1, []), [line]), 458, 100)
    assert '<path d="M44.0 108.0L144.0 8.0M344.0 58.0L444.0 108.0"' in svg


@pytest.mark.parametrize("task", views.TASKS)
def test_reliability_draws_the_report_s_curve_over_that_at_calibration(task):
    report = recent_report(views.troubled_view(task))
    layers = {layer.label: layer for layer in reliability_chart(report).legend}
    before = Report(report.reference.summary, report.reference)
    for label, curve in (("Now", report.reliability()), ("At calibration", before.reliability())):
        assert list(zip(layers[label].x, layers[label].y, strict=True)) == [
            (p.stated, p.observed) for p in curve
        ]
    assert "Over-confident." in reliability_svg(report, "title")
    assert pixels(reliability_png(report), style.BLUE) > 200


@pytest.mark.parametrize("task", views.TASKS)
def test_reliability_without_labels_says_so(task):
    report = Report(Summary(), replace(views.reference_of(task), summary=Summary()))
    assert "No labelled rows yet" in reliability_svg(report, "title")
    assert pixels(reliability_png(report), style.BLUE) == 0


@pytest.mark.parametrize("name", views.AWKWARD_NAMES)
def test_a_title_stays_text_in_svg(name):
    root = ElementTree.fromstring(reliability_svg(recent_report(views.troubled_view()), f"{name}\x01"))
    assert next(root.iter("{http://www.w3.org/2000/svg}text")).text == rf"{name}\x01"


def test_names_are_drawn_without_mathematics_or_missing_glyphs(caplog, fonts):
    figure = style.new_figure()
    axes = figure.add_subplot()
    for name in (*views.AWKWARD_NAMES, "\ud800\x00", "🙂"):
        axes.plot([0, 1], label=style.plain(name))
    legend = axes.legend(loc="center")
    with caplog.at_level(logging.WARNING):
        style.png(figure)
        coverage_png(views.named_view("東京 $\\frac$"))
    assert len(legend.get_texts()) == len(views.AWKWARD_NAMES) + 2 and not caplog.records
    assert style.plain("東京") != style.plain("大阪")


def test_the_coverage_picture_is_red_only_in_trouble():
    assert pixels(coverage_png(views.troubled_view()), style.RED) > 200
    assert pixels(coverage_png(views.healthy_view()), style.RED) == 0
    assert pixels(coverage_png(views.unlabelled_view()), style.BLUE) == 0


@pytest.mark.parametrize("oddity", views.ODDITIES)
def test_an_odd_series_has_a_picture(oddity):
    png = coverage_png(views.ODDITIES[oddity](views.troubled_view()))
    assert Image.open(io.BytesIO(png)).width == 770


def test_pictures_neither_follow_nor_change_the_caller_s_style():
    view, before = views.troubled_view(), dict(matplotlib.rcParams)
    pictures = coverage_png(view), reliability_png(recent_report(view))
    assert dict(matplotlib.rcParams) == before
    with matplotlib.style.context(["dark_background", {"savefig.dpi": 30, "font.size": 30}]):
        assert (coverage_png(view), reliability_png(recent_report(view))) == pictures


def test_a_year_of_days_leaves_the_band_in_sight():
    png = coverage_png(views.healthy_view(windows=366))
    image = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))[:, 70:740]
    # Its two edges run unbroken and dark across the plot.
    unbroken = np.flatnonzero((image.max(axis=2) < 190).mean(axis=1) > 0.98)
    assert np.ptp(unbroken[unbroken < 290]) > 40 and pixels(png, style.WHISKER) < 100


@pytest.fixture
def fonts(monkeypatch):
    """The machine's fonts, which start as none."""
    paths = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    style._family_with.cache_clear()
    yield paths
    style._family_with.cache_clear()


def font_with_tokyo(path):
    """Save a font in which the two letters are full blocks."""
    font = TTFont(font_manager.findfont(style.FONT))
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap = dict.fromkeys(map(ord, "東京"), "block")
    for name in font["name"].names:
        name.string = "Test Gothic"
    font.save(path)
    return str(path)


def test_a_letter_is_drawn_in_any_font_of_the_machine_that_has_it(fonts, tmp_path):
    fonts.append(font_with_tokyo(tmp_path / "gothic.ttf"))
    named, blank = (coverage_png(views.named_view(name)) for name in ("東京", "__"))
    assert pixels(named, style.INK) > pixels(blank, style.INK) + 200
    assert style.plain("東京") == "東京"


def test_without_a_font_a_picture_says_what_its_boxes_are(fonts):
    assert (style.drawable("東京 é"), style.plain("東京")) == ("□□ é", "□□ (U+6771 4EAC)")
    noted, usual = (Image.open(io.BytesIO(coverage_png(views.named_view(name)))) for name in ("東京", "ab"))
    assert noted.height == pytest.approx(usual.height + 20, abs=1)


def test_importing_the_pages_loads_neither_matplotlib_nor_jinja():
    modules = ", ".join(f"mlflow_conformal.report.{each}" for each in ("page", "pictures"))
    code = f"import sys, {modules}; assert not {{'matplotlib', 'jinja2'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
