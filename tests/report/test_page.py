import re
from dataclasses import replace

import pytest

from mlflow_conformal import names
from mlflow_conformal.diagnosis.drift import Drift
from mlflow_conformal.report.page import render_page
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.text import abridge
from tests.support import views
from tests.support.markup import Parsed


def read(view):
    return Parsed(render_page(view))


def with_regions(view, now, before, **reference):
    summary = replace(view.reference.summary, by_segment={"region": before})
    return replace(
        view,
        recent=replace(view.recent, by_segment={"region": now}),
        reference=replace(view.reference, summary=summary, **reference),
    )


def region_rows(view):
    rows = read(view).rows
    first = [row[0] for row in rows].index("region") + 1
    return [row[:5] for row in rows[first : first + len(view.recent.by_segment["region"])]]


@pytest.mark.parametrize("task", views.TASKS)
def test_the_verdict_the_remedy_since_when_and_for_whom_come_before_any_chart(task):
    view = views.troubled_view(task)
    page = render_page(view)
    top = Parsed(page[: page.index("<svg")]).text
    assert f"Alert (critical) {view.verdict.sentence} What to do: Ranking is intact, so recalibrate." in top
    assert "Since 16 May 2025" in top and "As of 31 May 2025, 06:00 UTC" in top
    assert f"Worst: region=EU {view.recent.by_segment['region']['EU'].coverage:.1%}" in top


@pytest.mark.parametrize(
    ("task", "present", "absent"),
    [
        ("binary", ["Brier score and its parts", "Observed rate", "Set size", "outcome class"], "Nominal"),
        ("multiclass", ["Confidence in the top label", "outcome=mid", "Mean set size"], "Interval score"),
        ("regression", ["Interval score", "Nominal coverage", "Mean width", "Width Labelled"], "Brier"),
    ],
)
def test_each_task_has_its_own_sections(task, present, absent):
    text = read(views.troubled_view(task)).text
    shared = [
        "Over-confident.",
        "3 pending windows",
        "3 of 15 columns drifted",
        "1 broken input",
        "A fall to 85%",
    ]
    assert [each for each in present + shared if each not in text] == []
    assert "67.1% (60.3\N{EN DASH}73.5) of 210 rows, against 85.0%" in text
    assert "12 rows arrived after" in text and absent not in text


def test_an_alert_about_one_segment_leads_with_that_segment():
    view = views.troubled_view()
    text = read(replace(view, alerts=[alert for alert in view.alerts if alert.segment])).text
    assert text.index("Coverage for region=EU") < text.index("Coverage of all rows")


def test_groups_are_ranked_by_their_own_fall_and_thin_ones_come_last():
    now = {"hard": (1000, 600), "fell": (1000, 800), "thin": (2, 0), "new": (100, 85), "blank": (0, 0)}
    before = {"hard": Tally(500, 500, 300), "fell": Tally(200, 200, 190), "thin": Tally(9, 9, 9)}
    view = with_regions(
        views.healthy_view(), {name: Tally(1000, *each) for name, each in now.items()}, before
    )
    assert region_rows(view) == [
        ["fell", "1,000", "80.0% (77.4\N{EN DASH}82.4)", "95.0% of 200", "\N{MINUS SIGN}15.0"],
        ["new", "100", "85.0% (76.5\N{EN DASH}91.4)", "unknown", ""],
        ["hard", "1,000", "60.0% (56.9\N{EN DASH}63.1)", "60.0% of 500", "0.0"],
        ["thin few rows", "2", "0.0% (0.0\N{EN DASH}84.2)", "100.0% of 9", "\N{MINUS SIGN}100.0"],
        ["blank", "0", "no labels", "unknown", ""],
    ]


def test_a_group_that_is_owed_the_target_is_held_to_it():
    now, before = {"EU": Tally(100, 100, 80)}, {"EU": Tally(50, 50, 48)}
    view = with_regions(views.healthy_view(), now, before, owed_by_column="region")
    assert region_rows(view)[0][3:] == ["96.0% of 50", "\N{MINUS SIGN}10.0"]


def test_widths_are_compared_with_the_same_widths_at_calibration():
    view = views.healthy_view("regression")
    rows = read(replace(view, recent=view.reference.summary)).rows
    quarters = [row for row in rows if re.fullmatch(r"[\d.]+ to [\d.]+", row[0])]
    assert [row[4] for row in quarters] == ["0.0"] * 4
    assert sum(int(row[3].split(" of ")[1]) for row in quarters) == 2_000


def test_scores_come_with_their_rows_and_interval_now_and_at_calibration():
    view = views.troubled_view()
    rows = {row[0]: row[1:] for row in read(view).rows}
    for when, brier in (
        ("21 to 27 May 2025", view.recent.brier),
        ("At calibration", view.reference.summary.brier),
    ):
        count, score, miscalibration, discrimination, uncertainty = rows[when]
        assert (count, score) == (f"{brier.count:,}", f"{brier.mean:.3g} ± {1.96 * brier.standard_error:.3g}")
        parts = float(miscalibration) - float(discrimination) + float(uncertainty)
        assert parts == pytest.approx(brier.mean, abs=2e-4)


def test_a_constant_width_is_said_not_to_drift_unless_it_did():
    view = views.healthy_view("regression", 3, constant_width=True)
    assert "so it cannot drift" in read(view).text
    last = view.windows[-1]
    moved = replace(last, metrics=last.metrics | {names.WIDTH_RATIO: 1.5})
    text = read(replace(view, windows=[*view.windows[:-1], moved])).text
    assert "cannot drift" not in text and "1.50 times that at calibration" in text


def test_alerts_are_listed_firing_first_with_their_dates():
    rows = [row[:2] for row in read(views.troubled_view()).rows if row[0].startswith(("firing", "resolved"))]
    assert rows == [
        ["firing critical", "since 16 May 2025"],
        ["firing warning", "since 17 May 2025"],
        ["resolved warning", "16 Apr 2025 to 21 Apr 2025"],
    ]


def test_a_small_sample_is_marked_too_small_and_not_as_free_of_drift():
    text = read(views.finding(views.troubled_view(), drift=Drift(80, True))).text
    assert "Too small to judge: 80 rows" in text and "drifted" not in text


@pytest.mark.parametrize("task", views.TASKS)
@pytest.mark.parametrize("make", [views.empty_view, views.unlabelled_view])
def test_missing_evidence_is_never_green(task, make):
    page = read(make(task))
    assert "verdict waiting" in page.values("class")
    assert "Coverage of all rows Unknown" in page.text and "reliability is unknown" in page.text


def test_a_healthy_series_is_green():
    page = read(views.healthy_view())
    assert "verdict ok" in page.values("class") and "✓ Healthy" in page.text


@pytest.mark.parametrize("task", views.TASKS)
@pytest.mark.parametrize("oddity", views.ODDITIES)
def test_an_odd_series_shows_no_undefined_figure(task, oddity):
    page = render_page(views.ODDITIES[oddity](views.troubled_view(task)))
    assert not re.search(r"\b(nan|inf|None\b(?! firing| in the| yet))|[ML]nan", page)
    assert "Coverage over time" in page


def test_without_calibration_figures_groups_say_unknown():
    view = views.troubled_view()
    view = replace(view, reference=replace(view.reference, summary=Summary()))
    assert {tuple(row[3:]) for row in region_rows(view)} == {("unknown", "")}


@pytest.mark.parametrize("name", views.AWKWARD_NAMES)
def test_names_stay_text(name):
    page = read(views.named_view(name))
    assert page.tags == read(views.named_view("plain")).tags
    places = (
        "{} v3",
        "stream {}",
        "{0}={0}",
        "Mend {}",
        "slice {}",
        "broken {}",
        "{} drifted",
        "note {}",
    )
    assert [place for place in places if place.format(name) not in page.text] == []


def test_control_characters_are_spelled_out():
    page = render_page(views.named_view("a\x00\u202e\ud800"))
    assert rb"a\x00\u202e\ud800 v3" in page.encode()


def test_long_names_stay_distinct():
    first, second = (abridge(f"{'x' * 200}{middle}{'x' * 200}") for middle in "ab")
    assert first != second and len(first) == 80


def test_a_long_name_keeps_its_end_and_its_version():
    text = read(views.named_view(f"{'x' * 200}_europe")).text
    assert "x_europe v3" in text and "x_europe=x" in text


def test_rows_with_a_blank_segment_are_counted_under_its_table():
    view = views.healthy_view()
    assert "have no region" not in read(view).text
    view = with_regions(view, {"EU": Tally(4000, 4000, 3600)}, {})
    assert "200 labelled rows have no region" in read(view).text


def test_the_page_asks_for_nothing_and_runs_nothing():
    markup = render_page(views.troubled_view("multiclass"))
    page = Parsed(markup)
    assert not {"script", "link", "img", "iframe", "a"} & set(page.tags)
    assert not page.values("src") + page.values("href") and "url(" not in markup and "@import" not in markup


def test_the_same_view_gives_the_same_page():
    assert render_page(views.troubled_view()) == render_page(views.troubled_view.__wrapped__())


def test_a_crowded_page_shows_every_segment_value_and_says_what_it_leaves_out():
    markup = render_page(views.crowded_view())
    page = Parsed(markup)
    assert len(markup.encode()) < 500_000
    assert {f"value {i} alert" for i in range(200)} <= {row[0] for row in page.rows}
    assert "the latest 400 of 2,000 windows" in page.text and "650 more are left out" in page.text


def test_the_page_is_under_a_megabyte_with_the_longest_names():
    view = views.crowded_view("multiclass", columns=30, name=lambda i: str(i) + '"' * 300)
    assert len(render_page(view).encode()) < 1_000_000


def test_old_figures_are_said_to_be_old():
    view = views.healthy_view()
    view = views.saying(view, start=view.windows[-7].start.isoformat(), end=view.windows[-1].end.isoformat())
    assert "old when" not in read(view).text
    assert "They were 90 days old when" in read(replace(view, as_of=view.as_of + 90 * views.DAY)).text


def test_a_slice_that_may_be_chance_is_not_shown():
    view = views.troubled_view()
    assert "tenure < 6" in read(view).text
    assert (
        "tenure < 6"
        not in read(views.finding(view, worst_slice=replace(view.findings.worst_slice, confirmed=False))).text
    )
