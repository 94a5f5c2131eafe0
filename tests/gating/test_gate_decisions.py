"""The gate's checks of models that promise recall, precision or accuracy."""

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier

from mlflow_conformal import calibrate
from mlflow_conformal.gating.trial import Shortfalls
from tests.support.candidates import BOTH, conformal, draw, examine, fit


def not_passed(rows, *models, **policy):
    checks = examine(rows, *models, **policy)[1]
    return {name: check.decision for name, check in checks.items() if check.decision != "pass"}


@pytest.mark.parametrize("promise", ["precision", "accuracy"])
def test_a_short_incumbent_does_not_excuse_a_timid_candidate(promise):
    rows, short = draw("binary", 20_000, 0), conformal("binary", 1, noise=0.85, rows=8000, promise=promise)
    timid, sound = (conformal("binary", 1, noise=n, rows=8000, promise=promise) for n in (1.7, 1))
    assert 0.87 < examine(rows, short)[1]["coverage"].value < 0.9
    assert not_passed(rows, timid, short) == {"act_share": "fail"}
    assert not_passed(rows, sound, short) == {}


@pytest.mark.parametrize(("errors", "kept"), [((12, 4), 600), ((5, 4), 0)])
def test_an_incumbent_that_cannot_reach_a_rate_keeps_half_of_its_actions_at_the_target(errors, kept):
    """The first 1,000 rows err at one rate, and the rest at a worse one."""
    places, reference = np.arange(2000.0), conformal("binary", 1, promise="precision").spec.reference
    right = places % np.where(places < 1000, *errors) > 0
    shift = Shortfalls.of(places, None, 1.0 * right).shift_for(0.95, reference)
    assert np.count_nonzero(places <= shift) == pytest.approx(kept, rel=0.1)


@pytest.mark.parametrize("promise", ["precision", "accuracy"])
def test_the_rows_acted_on_need_their_labels(promise):
    rows, model = draw("binary", 8000, 0), conformal("binary", 1, promise=promise)
    rows = rows[~model.predict(rows).act | (rows.index < 3000)]
    acts = model.predict(rows).act
    rows = rows.assign(y=rows.y.where(~acts | (rows.index < 1200)))
    assert rows.y.notna().mean() > 0.5
    labels = examine(rows, model)[1]["labels"]
    assert (labels.decision, labels.value) == ("insufficient", rows.y[acts].notna().mean())
    assert "rows acted on have a label" in labels.message


def test_recall_needs_the_labels_of_the_rows_not_acted_on():
    rows, model = draw("binary", 4000, 0), conformal("binary", 1, promise="recall")
    rows = rows.assign(y=rows.y.where(model.predict(rows).act))
    assert rows.y.notna().mean() > 0.5
    assert "rows not acted on have a label" in examine(rows, model)[1]["labels"].message


def test_recall_by_acting_on_every_row_does_not_pass():
    rows, held = draw("binary", 4000, 0), draw("binary", 2000, 1)
    blind = calibrate(DummyClassifier().fit(held[["a"]], held.y), held[["a"]], held.y, promise="recall")
    assert not_passed(rows, blind) == {"informative": "fail"}


def test_a_good_model_may_act_on_most_rows_where_most_are_positive():
    rows, held = (draw("binary", 8000, seed).query("y == 1 or index < 600") for seed in (0, 1))
    model = calibrate(fit("binary"), held[list(BOTH)], held.y, promise="recall")
    acts = model.predict(rows).act
    ruling, checks = examine(rows, model)
    assert acts.mean() > 0.8 and ruling == "pass"
    assert checks["informative"].value == pytest.approx(acts[rows.y == 0].mean())
    assert not_passed(rows[rows.y == 1], model)["informative"] == "insufficient"
