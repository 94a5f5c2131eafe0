"""The gate on evidence that flatters: swinging days, missing labels, copies, and a broken promise."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal import calibrate
from tests.support.candidates import BOTH, conformal, draw, examine, fit


def not_passed(checks):
    return {name: check.decision for name, check in checks.items() if check.decision != "pass"}


def dated(noises, seed=0, rows=500):
    """Return one day of rows for each level of noise."""
    days = (draw("regression", rows, [seed, day], noise=noise) for day, noise in enumerate(noises))
    start = pd.Timestamp("2025-03-01")
    return pd.concat([each.assign(ts=start + pd.Timedelta(days=n)) for n, each in enumerate(days)])


def calibrated_on(rows, **keywords):
    return calibrate(fit("regression"), rows[[*BOTH, "ts", "region"]], rows.y, time="ts", **keywords)


SWINGING = [0.7, 0.75, 0.9, 1.3, 1.35, 1.0, 0.7]


def test_a_swinging_week_asks_for_more_days_and_a_steady_one_passes():
    model = conformal("regression", 1)
    assert examine(dated([1] * 7), model, time="ts")[0] == "pass"
    assert examine(dated(SWINGING), model)[0] == "pass"
    ruling, checks = examine(dated(SWINGING), model, time="ts", segment="region")
    assert ruling == "insufficient" and checks["coverage"].low < 0.8
    assert checks["coverage"].days_needed > 30 and checks["coverage[region=EU]"].days_needed > 7
    assert (
        "days are needed" in checks["coverage"].message
        and "rows are needed" not in checks["coverage"].message
    )


@pytest.mark.parametrize(("noises", "ruling"), [([1] * 21, "pass"), (SWINGING * 3, "insufficient")])
def test_one_day_is_judged_by_how_calibrations_days_swung(noises, ruling):
    model = calibrated_on(dated(noises, seed=1))
    assert examine(dated([1], rows=3000), model, time="ts")[0] == ruling


@pytest.mark.parametrize("days", [1, 3, 7])
def test_a_refresh_after_a_fall_passes_as_an_improvement_within_days(days):
    stale, fresh = (calibrated_on(dated(np.multiply(SWINGING * 2, each), seed=1)) for each in (0.38, 0.92))
    ruling, checks = examine(dated(SWINGING[::-1][:days]), fresh, stale, time="ts", accept_improvement=True)
    assert ruling == "pass" and checks["improvement"].value > 0.3


def test_a_comparison_is_clustered_by_day():
    rows = draw("binary", 4000, 0)
    rows = rows.assign(ts=pd.Timestamp("2025-03-01") + pd.to_timedelta(rows.b.rank() // 400 * 7 % 11, "D"))
    models = conformal("binary", 2, features=("a",)), conformal("binary", 1)
    plain, by_day = (examine(rows, *models, time=time)[1]["brier"] for time in (None, "ts"))
    assert by_day.value == plain.value and by_day.high - by_day.low > 3 * (plain.high - plain.low)


@pytest.mark.parametrize("kept", [0, 0.02, 0.3])
@pytest.mark.parametrize("how", ["absent", "unlabelled"])
def test_rows_that_lack_a_class_are_insufficient(how, kept):
    rows = draw("binary", 6000, 0)
    keep = (rows.y == 0) | (rows.index < kept * len(rows))
    rows = rows[keep] if how == "absent" else rows.assign(y=rows.y.where(keep))
    ruling, checks = examine(rows, conformal("binary", 1), min_label_share=0.4)
    assert ruling == "insufficient" and "far less of '1'" in checks["labels"].message


def test_a_few_labels_are_insufficient_unless_the_policy_says_that_they_are_a_sample():
    rows, model = draw("regression", 6000, 0, noise=1.25), conformal("regression", 1)
    easy = (rows.y - rows.a - rows.b).abs().lt(1.7) & (rows.index < 730)
    checks = examine(rows.assign(y=rows.y.where(easy)), model)[1]
    assert (
        not_passed(checks) == {"labels": "insufficient"} and "--min-label-share" in checks["labels"].message
    )
    sampled = draw("binary", 12_000, 0).assign(y=lambda rows: rows.y.where(rows.index < 2000))
    assert examine(sampled, conformal("binary", 1), min_label_share=0.1)[0] == "pass"


@pytest.mark.parametrize("step", [0.25, 1, 2])
@pytest.mark.parametrize("copies", [50, np.arange(30, 70)])
def test_copies_of_a_few_whole_numbers_are_insufficient(step, copies):
    held, fresh = ((draw("regression", 2000, seed).drop(columns="region") / step).round() for seed in (1, 2))
    model = calibrate(fit("regression"), held[list(BOTH)], held.y)
    assert "repeats" not in examine(fresh, model)[1]
    if step < 1 or np.ndim(copies) == 0:
        ruling, checks = examine(fresh.loc[fresh.index[:40].repeat(copies)], model)
        assert ruling != "pass" and checks["repeats"].decision == "insufficient"


def test_a_class_that_mondrian_promised_fails_without_a_flag():
    def rare(seed):
        rows = draw("binary", 8000, seed)
        return rows[(rows.y == 0) | (rows.index < 600)]

    held, rows = rare(1), rare(2)
    model = calibrate(fit("binary"), held[list(BOTH)], held.y, method="mondrian")
    assert examine(rows, model)[0] == "pass"
    checks = examine(rows.assign(a=rows.a - 0.7 * rows.y), model)[1]
    assert checks["groups"].decision == "fail" and "class=1" in checks["groups"].message


@cache
def shops(seed, rows):
    data = draw("regression", rows, seed)
    return data.assign(shop=data.index % 150)


def test_many_small_groups_do_not_fail_by_luck_and_one_broken_combination_does():
    def model(seed):
        held = shops(seed, 9000)
        X = held[[*BOTH, "shop", "region"]]
        return calibrate(fit("regression"), X, held.y, method="mondrian", by=["shop", "region"])

    rows = shops(0, 45_000)
    assert [examine(rows, model(seed))[0] for seed in (1, 2, 3)] == ["pass"] * 3
    broken = rows.assign(y=rows.y + 3 * ((rows.shop == 7) & (rows.region == "EU")))
    checks = examine(broken, model(1))[1]
    assert not_passed(checks) == {"groups": "fail"} and "shop=7, region=EU" in checks["groups"].message


def test_the_groups_of_an_improvement_are_held_to_what_it_covers_in_all():
    stale, fresh = (
        calibrated_on(dated([noise] * 7, seed=1), method="mondrian", by="region") for noise in (0.4, 0.8)
    )
    assert examine(dated([1] * 7), fresh, stale, time="ts", accept_improvement=True)[0] == "pass"
