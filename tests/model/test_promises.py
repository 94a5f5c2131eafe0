"""Promises other than coverage: their thresholds, answers, figures and refusals, and their logs."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, mean_pinball_loss, precision_score, recall_score

import mlflow_conformal as mc
from mlflow_conformal import InputError, plots
from mlflow_conformal.model.calibrate import Roles
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.log_refresh import calibrate_on_log
from mlflow_conformal.model.predictions import score
from mlflow_conformal.model.rows import FromRows, RowLayout
from mlflow_conformal.model.served import served_columns
from mlflow_conformal.model.storage import load_spec, save_spec
from mlflow_conformal.options.versions import CalibrationOptions
from mlflow_conformal.stats.metrics.summary import summarise
from tests.support.candidates import BOTH, conformal, draw, fit

CASES = [
    ("regression", {"promise": "upper"}),
    ("regression", {"promise": "lower", "score": "normalized"}),
    ("regression", {"promise": "upper", "score": "normalized", "alpha": 0.7}),
    ("regression", {"promise": "lower", "score": "cqr", "quantile_models": (fit("regression"),) * 2}),
    ("regression", {"promise": "upper", "score": "cqr", "quantile_models": (fit("regression"),) * 2}),
    ("binary", {"promise": "recall"}),
    ("binary", {"promise": "precision", "positive": 0}),
    ("binary", {"promise": "accuracy", "recalibration": "isotonic", "rows": 4000}),
    ("multiclass", {"promise": "recall", "positive": "z"}),
    ("multiclass", {"promise": "precision", "positive": "x"}),
    ("multiclass", {"promise": "accuracy"}),
]
every_case = pytest.mark.parametrize(
    ("task", "settings"), CASES, ids=[f"{a}-{b['promise']}" for a, b in CASES]
)


def of_outputs(column, values, labels, **settings):
    return mc.calibrate(None, pd.DataFrame({column: values}), labels, **settings)


@pytest.mark.parametrize(("promise", "bound"), [("upper", 106.0), ("lower", 94.0)])
def test_a_bound_is_the_quantile_of_the_signed_residuals(promise, bound):
    # Of 19 residuals from -9 to 9, alpha 0.2 takes the 16th from the bound's far side.
    model = of_outputs("prediction", np.zeros(19), np.arange(-9.0, 10), promise=promise, alpha=0.2)
    said = model.predict(pd.DataFrame({"prediction": [100.0]}))
    assert said.to_dict("records") == [{"prediction": 100.0, promise: bound}]


def test_recall_takes_its_quantile_among_the_positive_rows():
    # Of 9 positives, alpha 0.2 keeps the 8 likeliest. The negatives have no say.
    probability = [*np.arange(1, 10) / 10, *[0.15] * 30]
    model = of_outputs("probability", probability, [1] * 9 + [0] * 30, promise="recall", alpha=0.2)
    said = model.predict(pd.DataFrame({"probability": [0.19, 0.2, 0.9]}))
    assert list(said) == ["prediction", "probability", "act"] and said.act.tolist() == [False, True, True]


def test_precision_stops_before_the_errors_that_it_cannot_afford():
    # 0.9 ** 100 is far within the risk, and 30 errors in 200 are over 10%.
    probability, labels = np.repeat([0.9, 0.7, 0.1], 100), np.repeat([1, 1, 0, 0], [100, 70, 30, 100])
    model = of_outputs("probability", probability, labels, promise="precision")
    rows = pd.DataFrame({"probability": [0.9, np.float32(0.9), 0.7]})
    assert model.predict(rows).act.tolist() == [True, True, False]
    assert model.predict(rows, alpha=0.25).act.all()


@every_case
def test_the_figures_are_those_of_an_independent_count(task, settings):
    model, rows, name = conformal(task, 1, **settings), draw(task, 6000, 5), settings["promise"]
    said, metrics = model.predict(rows), mc.evaluate(model, rows, rows.y, segment="region").metrics
    if task == "regression":
        kept = rows.y <= said.upper if name == "upper" else rows.y >= said.lower
        level = 1 - model.alpha if name == "upper" else model.alpha
        assert metrics["width/mean"] == pytest.approx((said[name] - said.prediction).abs().mean())
        loss = mean_pinball_loss(rows.y, said[name], alpha=level)
        assert metrics["scores/interval_score"] == pytest.approx(loss / model.alpha)
        assert metrics["coverage/empirical"] == kept.mean() == pytest.approx(1 - model.alpha, abs=0.04)
        return
    positive = rows.y == settings.get("positive", 1)

    def rate(part):
        if name == "accuracy":
            return (said.prediction == rows.y)[said.act & part].mean()
        return {"recall": recall_score, "precision": precision_score}[name](positive[part], said.act[part])

    assert metrics[f"{name}/empirical"] == pytest.approx(rate(rows.y.notna()))
    assert metrics["segment region/EU"] == pytest.approx(rate(rows.region == "EU"))
    assert metrics[f"{name}/empirical"] > 0.87 and metrics[f"{name}/target"] == 0.9
    assert metrics["act/share"] == pytest.approx(said.act.mean())
    assert metrics["rows/labelled"] == 6000
    assert metrics["rows/counted"] == (positive if name == "recall" else said.act).sum()
    assert not [key for key in metrics if key.startswith(("coverage", "width", "sets"))]
    if task == "binary":
        assert metrics["calibration/brier"] == pytest.approx(brier_score_loss(positive, said.probability))


@every_case
def test_a_stored_model_a_log_and_stored_rows_give_the_same(task, settings, tmp_path):
    model, rows = conformal(task, 1, **settings), draw(task, 1000, 5)
    save_spec(model.spec, tmp_path)
    spec, said = load_spec(tmp_path), model.predict(rows)
    pd.testing.assert_frame_equal(
        mc.ConformalModel(spec, model.base, model.quantile_models).predict(rows), said
    )
    expected = mc.evaluate(model, rows, rows.y).summary
    log = served_columns(spec, list(said), {})
    stored = [
        RowLayout({}).rows(source, frame, source.predict(frame)).table()
        for source, frame in ((log, said), (FromModel(model), rows))
    ]
    kept = FromRows(spec.reference, spec, spec.vocabulary)
    times = [np.zeros(1000, "datetime64[us]")]
    found = [kept.read(each.append_column("time", times), rows.y, ()).outcomes() for each in stored]
    for outcomes in (score(log.predict(said), rows.y), *found):
        assert summarise(outcomes).total == expected.total
        assert outcomes.forecast.width.mean() == pytest.approx(expected.width.mean)


@pytest.mark.parametrize(("task", "settings"), [*CASES[:7], CASES[-1]])
def test_a_refresh_from_the_log_finds_the_threshold_of_one_from_the_features(task, settings):
    model, rows = conformal(task, 1, **settings), draw(task, 2000, 5)
    said = model.predict(rows)
    options = CalibrationOptions(model.alpha, settings["promise"], positive=model.spec.options["positive"])
    log = served_columns(model.spec, list(said), {})
    refreshed = calibrate_on_log(model, log, said, rows.y, options, Roles())
    total = mc.evaluate(refreshed, rows, rows.y).summary.total
    assert total.coverage == pytest.approx(refreshed.spec.reference.summary.total.coverage, abs=0.002)
    assert 0 <= total.coverage - (1 - model.alpha) < (0.002 if model.spec.promise.is_quantile else 0.05)


def test_a_log_of_decisions_alone_is_enough_and_its_answers_stand():
    model, rows = conformal("multiclass", 1, promise="accuracy"), draw("multiclass", 500, 5)
    said = model.predict(rows)[["prediction", "act"]].assign(act=True)
    outcomes = score(served_columns(model.spec, list(said), {}).predict(said), rows.y)
    assert summarise(outcomes).total.coverage == (said.prediction == rows.y).mean()
    with pytest.raises(InputError, match="needs the column prediction"):
        served_columns(model.spec, ["act"], {}).predict(said)
    with pytest.raises(InputError, match="must have the columns prediction and upper"):
        served_columns(conformal("regression", 1, promise="upper").spec, ["upper"], {})
    local = conformal("regression", 1, promise="upper", method="localized").spec
    with pytest.raises(InputError, match="log of a localized bound"):
        served_columns(local, ["prediction", "upper"], {}).require_adaptable()


@pytest.mark.parametrize(("task", "promise"), [("regression", "upper"), ("binary", "recall")])
def test_a_quantile_promise_takes_groups_and_weights(task, promise):
    rows = draw(task, 6000, 1).assign(region=lambda x: np.where(x.a > 0, "EU", "US"))
    X = rows.drop(columns="y")
    model = mc.calibrate(fit(task), X, rows.y, promise=promise, method="mondrian", by="region")
    found = mc.evaluate(model, X, rows.y, segment="region").summary.by_segment["region"]
    assert [each.coverage for each in found.values()] == pytest.approx([0.9, 0.9], abs=0.003)
    weights = np.where((rows.a < 0) | (rows.y > 2), 5.0, 1.0)
    model = mc.calibrate(fit(task), X[["a", "b"]], rows.y, promise=promise, sample_weight=weights)
    assert mc.evaluate(model, X, rows.y, sample_weight=weights).summary.total.coverage == pytest.approx(
        0.9, abs=0.003
    )


@pytest.mark.parametrize("settings", [{"method": "localized"}, {"method": "kernel"}, {"floor": 0}])
def test_a_bound_holds_under_other_methods_and_on_a_floor(settings):
    held, rows = (draw("regression", 3000, seed).assign(y=lambda x: x.y.clip(0)) for seed in (1, 2))
    model = mc.calibrate(fit("regression"), held[["a", "b"]], held.y, promise="upper", **settings)
    assert np.isfinite(model.spec.scores).all()
    assert (rows.y <= model.predict(rows).upper).mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        ("binary", {"promise": "upper"}, "can promise coverage, recall, precision or accuracy"),
        ("regression", {"promise": "recall"}, "can promise coverage, upper or lower"),
        ("multiclass", {"promise": "recall"}, "Recall is of one class"),
        ("multiclass", {"promise": "accuracy", "positive": "x"}, "needs a binary classifier"),
        ("binary", {"promise": "precision", "method": "mondrian", "by": "a"}, "is no quantile"),
        ("binary", {"promise": "recall", "method": "mondrian"}, "'mondrian' with by"),
        ("binary", {"promise": "recall", "score": "aps"}, "needs the score lac"),
        ("binary", {"promise": "recall", "rule": "absolute_width"}, "A rule judges intervals"),
        ("binary", {"promise": "accuracy", "sample_weight": np.arange(1, 2001)}, "not right for weighted"),
        ("binary", {"promise": "precison"}, "precision"),
    ],
)
def test_what_would_not_be_right_is_refused(task, settings, words):
    with pytest.raises(InputError, match=words):
        conformal(task, 1, **settings)


@pytest.mark.parametrize("promise", ["recall", "precision", "accuracy"])
def test_a_promise_that_the_rows_cannot_support_names_the_best_that_they_can(promise):
    with pytest.raises(InputError, match="The best that they can") as refusal:
        conformal("binary", 1, rows=150, promise=promise, alpha=0.01)
    best = float(str(refusal.value).split("at alpha=")[1].split(". ")[0])
    assert conformal("binary", 1, rows=150, promise=promise, alpha=best).alpha == best
    with pytest.raises(InputError):
        conformal("binary", 1, rows=150, promise=promise, alpha=best - 0.005)


def test_the_picture_of_the_trade_marks_the_chosen_point():
    model, rows = conformal("binary", 1, promise="precision"), draw("binary", 2000, 5)
    metrics, axes = mc.evaluate(model, rows, rows.y).metrics, plots.trade(model, rows, rows.y).axes[0]
    chosen = [metrics["act/share"], metrics["precision/empirical"]]
    assert axes.collections[0].get_offsets().tolist() == [pytest.approx(chosen)]
    assert axes.lines[0].get_xydata()[-1] == pytest.approx([1, rows.y.mean()], abs=0.03)


@pytest.mark.parametrize("promise", ["recall", "precision"])
def test_the_positive_class_must_be_named_unless_its_label_says_so(promise):
    rows = draw("binary", 3000, 0)
    X, settings = rows[list(BOTH)], {"promise": promise, "alpha": 0.3}
    for labels in ((0, 1), (-1, 1), (False, True), ("no", "yes")):
        y = rows.y.map(dict(enumerate(labels)))
        assert mc.calibrate(LogisticRegression().fit(X, y), X, y, **settings).classes[1] == labels[1]
    y = rows.y.map({0: "ok", 1: "fraud"})
    base = LogisticRegression().fit(X, y)
    for unnamed in (base, mc.calibrate(base, X, y)):
        with pytest.raises(InputError, match=r"Name it with positive: \['fraud', 'ok'\]"):
            mc.calibrate(unnamed, X, y, **settings)
    for named in ({"positive": "fraud"}, {"positive": "ok", **settings}):
        assert (
            mc.calibrate(mc.calibrate(base, X, y, **named), X, y, **settings).classes[1] == named["positive"]
        )
