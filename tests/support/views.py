"""Simulated series for the pages: split conformal on made-up rows, reduced by the real summaries."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
from scipy.special import expit, softmax

from mlflow_conformal.alerts import Alert
from mlflow_conformal.diagnosis.advice import Advice
from mlflow_conformal.diagnosis.drift import ColumnDrift, Drift
from mlflow_conformal.diagnosis.inputs import BrokenInput
from mlflow_conformal.diagnosis.sample import Slice
from mlflow_conformal.pages.health import Health
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.series.state import Window
from mlflow_conformal.series.status import Figure
from mlflow_conformal.series.verdict import Verdict
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.summary import Reference, Summary, summarise
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.outcomes import Groups, Outcomes, PredictionSets
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.snapshot import LastJob
from mlflow_conformal.text import time_span

TASKS = ("binary", "multiclass", "regression")
FIRST_DAY = datetime(2025, 4, 1, tzinfo=UTC)
DAY = timedelta(days=1)
REGIONS = ("US", "EU", "APAC", "LATAM")
CLASSES = {"binary": ("stays", "leaves"), "multiclass": ("low", "mid", "high"), "regression": ()}
AWKWARD_NAMES = (
    "<b>x</b>",
    "a|b",
    "../x",
    "@channel",
    "o'brien",
    "$x$",
    "_x",
    "![a](b)",
    "www.example.com",
    "東京",
    '"><script>alert(1)</script>',
    "{{ 7 * 7 }}",
    r"$\frac$",
)


def _draw(task, random, harm, constant_width):
    """Return predictions, truth and each row's score. ``harm`` (one value a row) is 0 where all is well."""
    rows = len(harm)
    if task == "regression":
        point = random.normal(30, 20, rows)
        spread = np.ones(rows) * 8 if constant_width else random.uniform(4, 12, rows) * (1 + harm / 4)
        truth = point + spread * (1 + harm / 2) * random.normal(size=rows)
        return (point, spread), truth, np.abs(truth - point) / spread
    if task == "binary":
        logit = random.normal(-1, 2, rows)
        probabilities = np.column_stack([expit(-logit), expit(logit)])
        truth = (random.random(rows) < expit(logit / (1 + harm))).astype(int)
    else:
        logits = random.normal(0, 2, (rows, 3))
        probabilities = softmax(logits, axis=1)
        truth = (logits / (1 + harm[:, None]) + random.gumbel(size=(rows, 3))).argmax(axis=1)
    return probabilities, truth, 1 - probabilities[np.arange(rows), truth]


@cache
def _calibration_scores(task, constant_width):
    return np.sort(_draw(task, np.random.default_rng(0), np.zeros(2_000), constant_width)[2])


def summary_of(task, rows, *, seed=1, harm=0.0, labelled=1.0, constant_width=False):
    """Return the summary of simulated rows, with ``harm`` done to all and most to region EU."""
    random, scores = np.random.default_rng(seed), _calibration_scores(task, constant_width)
    region = random.choice(4, rows, p=(0.5, 0.3, 0.19, 0.01))
    said, truth, score = _draw(task, random, harm * np.where(region == 1, 2.5, 0.5), constant_width)
    known, q = np.arange(rows) < labelled * rows, scores[1_800]
    levels = None
    if task == "regression":
        point, spread = said
        forecast = PredictionSets(task, 0.1, point=point, lower=point - q * spread, upper=point + q * spread)
        levels = np.searchsorted(scores, score) / (len(scores) + 1)
    else:
        forecast = PredictionSets(task, 0.1, probabilities=said, sets=1 - said <= q)
        if task == "binary":
            forecast = replace(forecast, lower=(said[:, 1] - q).clip(0), upper=(said[:, 1] + q).clip(max=1))
    outcomes = Outcomes(forecast, np.where(known, truth, np.nan), known & (score <= q), CLASSES[task], levels)
    return summarise(outcomes, {"region": Groups(region, REGIONS)})


@cache
def reference_of(task, constant_width=False):
    summary = summary_of(task, 2_000, seed=2, constant_width=constant_width)
    return Reference(task, 0.1, 2_000, summary, CLASSES[task])


def window_of(step, state, summary, reference):
    start, report = FIRST_DAY + step * DAY, Report(summary, reference)
    return Window(step, start, start + DAY, start + DAY, state, report.metrics, report.verdict)


def alert_of(kind="coverage_under", *, since=0, until=None, severity="critical", message="", segment=None):
    """Return an alert that runs between two days of the series."""
    first, last = (None if day is None else (FIRST_DAY + day * DAY).isoformat() for day in (since, until))
    state = "firing" if until is None else "resolved"
    return Alert(f"{kind}-{since}-{segment}", kind, severity, state, message or kind, first, last, segment)


def empty_view(task="binary", constant_width=False):
    """Return a series with no windows."""
    return SeriesView(
        title="churn v3",
        model="models:/churn/3",
        stream="default",
        verdict=Verdict("Too little evidence", "waiting", "No window has settled yet."),
        as_of=FIRST_DAY + timedelta(hours=6),
        timezone="UTC",
        target_name="outcome",
        reference=reference_of(task, constant_width),
        band=(0.88, 0.92),
    )


def saying(view, **changes):
    return replace(view, verdict=replace(view.verdict, **changes))


def finding(view, **changes):
    return replace(view, findings=replace(view.findings, **changes))


def figure_of(tally, expected, segment=None):
    return (
        Figure(tally.coverage, *tally.interval, tally.labelled, expected, segment) if tally.labelled else None
    )


def _with_windows(view, states, summaries):
    windows = [
        window_of(step, *each, view.reference)
        for step, each in enumerate(zip(states, summaries, strict=True))
    ]
    steps = tuple(step for step, state in enumerate(states) if state != "pending")[-7:]
    recent = sum((summaries[step] for step in steps), Summary())
    period = time_span(windows[steps[0]].start, windows[steps[-1]].end, "UTC") if steps else None
    return replace(
        view,
        windows=windows,
        total_windows=len(windows),
        as_of=windows[-1].at + timedelta(hours=6),
        recent=recent,
        verdict=replace(view.verdict, steps=steps, period=period, coverage=figure_of(recent.total, 0.9)),
    )


@cache
def healthy_view(task="binary", windows=30, constant_width=False):
    summaries = [
        summary_of(task, 600, seed=10 + step, constant_width=constant_width) for step in range(windows)
    ]
    view = _with_windows(empty_view(task, constant_width), ["ok"] * windows, summaries)
    return replace(
        saying(view, word="Healthy", tone="ok", sentence="Coverage is within the healthy band."),
        sensitivity="A fall to 85% would be seen in about 5 windows.",
    )


@cache
def unlabelled_view(task="binary", windows=5):
    summaries = [summary_of(task, 600, seed=10 + step, labelled=0) for step in range(windows)]
    view = _with_windows(empty_view(task), ["pending"] * windows, summaries)
    return replace(saying(view, word="Waiting for labels"))


@cache
def troubled_view(task="binary", windows=60):
    """Return a series with a past spell, a thin window, a fall that goes on, and three pending windows."""
    past, thin, onset = range(windows // 4, windows // 3), windows // 2, windows * 3 // 4
    states, summaries = [], []
    for step in range(windows):
        harm = 0.45 if step in past else 0.7 if step >= onset else 0
        labelled = {windows - 3: 0.6, windows - 2: 0.2, windows - 1: 0}.get(step, 1)
        rows = 8 if step == thin else 600
        summaries.append(summary_of(task, rows, seed=10 + step, harm=harm, labelled=labelled))
        states.append(
            "pending" if labelled < 1 else "insufficient" if step == thin else "under" if harm else "ok"
        )
    view = _with_windows(empty_view(task), states, summaries)
    total, since = view.recent.total, FIRST_DAY + onset * DAY
    low, high = total.interval
    headline = (
        f"churn v3: coverage is {total.coverage:.1%} ({100 * low:.1f}-{100 * high:.1f}) "
        f"against a target of 90%, since {since.day} {since:%B}."
    )
    drifts = [
        ColumnDrift(f"feature_{i}", "Jensen-Shannon distance", 0.6 / (i + 1) ** 1.5, i < 3, 0.0)
        for i in range(14)
    ]
    worst = figure_of(view.recent.by_segment["region"]["EU"], 0.91, ("region", "EU"))
    words = {"word": "Alert (critical)", "tone": "critical", "sentence": headline}
    return replace(
        saying(
            view, **words, since=since.isoformat(), worst=worst, advice="Ranking is intact, so recalibrate."
        ),
        alerts=[
            alert_of(since=past.start, until=past.stop, severity="warning", message="Coverage was 85.2%."),
            alert_of(since=onset + 1, severity="warning", message="EU is at 76%.", segment=("region", "EU")),
            alert_of(since=onset, message=headline),
        ],
        findings=replace(
            view.findings,
            advice=Advice(
                "recalibrate",
                "Ranking is intact, so recalibrate.",
                ("AUC is 0.85, against 0.86 at calibration.", "Miscalibration rose from 0.002 to 0.011."),
            ),
            worst_slice=Slice(
                "region is EU and tenure < 6", Tally(210, 210, 141), Tally(1890, 1890, 1607), True
            ),
            broken=[
                BrokenInput(
                    "income", "missing", "income is missing in 71% of rows, against 2% at calibration."
                )
            ],
            drift=Drift(
                4_200, False, (*drifts, ColumnDrift("income", "Jensen-Shannon distance", 0.02, False, 0.69))
            ),
        ),
        sensitivity="A fall to 85% would be seen in about 5 windows.",
        notes=["12 rows arrived after their window had settled."],
    )


def crowded_view(task="binary", *, columns=1, name="value {}".format):
    """Return 400 windows, with 200 values in each of ``columns`` segments, 900 features and 400 alerts."""
    view = troubled_view(task)
    windows = []
    for step in range(400):
        start = FIRST_DAY + step * DAY
        like = view.windows[step % 57 if step < 397 else step - 400]
        windows.append(replace(like, step=step, start=start, end=start + DAY, at=start + DAY))
    tallies = {name(i): Tally(400 + i, 400 + i, 300 + i) for i in range(200)}
    segments = {name(f"column {i}"): tallies for i in range(columns)}
    return replace(
        view,
        windows=windows,
        total_windows=2_000,
        as_of=windows[-1].at,
        recent=replace(view.recent, by_segment=segments),
        reference=replace(view.reference, summary=replace(view.reference.summary, by_segment=segments)),
        alerts=[
            alert_of(since=i, message=name(i) * 9, segment=(name("column 0"), name(i))) for i in range(400)
        ],
        findings=replace(
            view.findings,
            broken=[BrokenInput(name(i), "missing", name(i) * 9) for i in range(900)],
            drift=Drift(
                5_000, False, tuple(ColumnDrift(name(i), "distance", 0.3, True, 0.1) for i in range(900))
            ),
        ),
    )


def named_view(name):
    """Return a multiclass series in which all that a user can name bears ``name``."""
    view = troubled_view("multiclass", 16)

    def renamed(summary):
        by_class = {name if label == "low" else label: each for label, each in summary.by_class.items()}
        return replace(
            summary, by_class=by_class, by_segment={name: {name: summary.by_segment["region"]["EU"]}}
        )

    return replace(
        saying(
            view,
            sentence=f"{name} is in trouble",
            advice=f"Mend {name}",
            worst=replace(view.verdict.worst, segment=(name, name)),
        ),
        title=f"{name} v3",
        model=f"models:/{name}/3",
        stream=name,
        target_name=name,
        recent=renamed(view.recent),
        reference=replace(
            view.reference, classes=(name, "mid", "high"), summary=renamed(view.reference.summary)
        ),
        alerts=[alert_of(since=12, message=f"worst is {name}", segment=(name, name)), alert_of(since=12)],
        findings=replace(
            view.findings,
            advice=Advice("fix_pipeline", f"Mend {name}", (f"evidence {name}",)),
            worst_slice=replace(view.findings.worst_slice, description=f"slice {name}"),
            broken=[BrokenInput(name, "missing", f"broken {name}")],
            drift=Drift(500, False, (ColumnDrift(name, "distance", 0.3, True, 0.0),)),
        ),
        notes=[f"note {name}"],
    )


def _each_window(change):
    return lambda view: replace(view, windows=[replace(each, **change(each)) for each in view.windows])


def _constant(value):
    return _each_window(lambda window: {"metrics": dict.fromkeys(window.metrics, value)})


# Each turns an ordinary series into one that a chart could trip on.
ODDITIES = {
    "no windows": lambda view: replace(view, windows=[], total_windows=0),
    "one window": lambda view: replace(view, windows=view.windows[:1], total_windows=1),
    "no time": _each_window(lambda window: {"start": None, "end": None}),
    "one window without time": lambda view: replace(
        view, windows=[replace(view.windows[0], start=None, end=None)]
    ),
    "one instant": _each_window(lambda window: {"start": FIRST_DAY, "end": FIRST_DAY}),
    "gaps": lambda view: replace(view, windows=[*view.windows[:3], view.windows[20], *view.windows[50:]]),
    "no metrics": _each_window(lambda window: {"metrics": {}}),
    "few metrics": _each_window(
        lambda window: {"metrics": dict(list(window.metrics.items())[window.step % 3 :: 3])}
    ),
    "all zero": _constant(0.0),
    "all one": _constant(1.0),
    "empty reference": lambda view: replace(view, reference=replace(view.reference, summary=Summary())),
    "nothing recent": lambda view: replace(
        saying(view, coverage=None, worst=None, steps=()), recent=Summary()
    ),
    "no band": lambda view: replace(view, band=(0.9, 0.9)),
}


def health_of(view):
    """Return what the pages of the registry would know of a view's series."""
    series = Series("key", 0, view.model, view.stream, "1" * 18, "f" * 32, "history")
    last = LastJob(
        *(1, "", "ok", 0.9, 0, tuple(view.firing), None, {}, None, ()),
        verdict=view.verdict,
        as_of=view.as_of,
        timezone=view.timezone,
        drift_page=view.drift_page,
        has_windows=bool(view.windows),
    )
    return Health("3", view.stream, "ok", series=series, last=last)
