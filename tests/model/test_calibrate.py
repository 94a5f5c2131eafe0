import json

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal import calibrate
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.conformal import evaluate
from tests.support.echo_models import EchoClassifier, EchoRegressor, example, keywords, outcomes_of


def binary(positive):
    return np.column_stack([1 - np.array(positive), positive])


def steady(classes, /, **options):
    """A classifier whose every calibration score is 0.3."""
    row = [0.7, *[0.3 / (len(classes) - 1)] * (len(classes) - 1)]
    return calibrate(EchoClassifier(classes), [row] * 20, [classes[0]] * 20, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_prediction_is_never_the_memory_that_the_base_model_handed_back(dtype):
    class Recalling:
        said = np.arange(20, dtype=dtype)

        def predict(self, X):
            return self.said[: len(X)]

    X = pd.DataFrame({"x": np.arange(20.0)})
    served = calibrate(Recalling(), X, X.x + 1).predict(X)
    assert served["prediction"].tolist() == list(range(20))
    assert not np.shares_memory(served["prediction"].to_numpy(), Recalling.said)


def test_regression_interval_is_the_prediction_and_the_exact_quantile():
    model = calibrate(EchoRegressor(), np.zeros((19, 1)), np.arange(1, 20), alpha=0.2)
    assert model.predict([[100.0]]).iloc[0].to_dict() == {
        "prediction": 100,
        "lower": 84,
        "upper": 116,
        "width": 32,
    }
    assert model.predict([[0.0]], alpha=0.5)["upper"][0] == 10
    with pytest.raises(InputError, match="at least 99 calibration rows, got 19"):
        model.predict([[0.0]], alpha=0.01)
    with pytest.raises(InputError, match="between 0 and 1"):
        model.predict([[0.0]], alpha=90)


@pytest.mark.parametrize("row", [np.array([0.3, 0.7]), np.float32([0.1, 0.9]), np.float32([0.1, 0.2, 0.7])])
@pytest.mark.parametrize("method", ["split", "mondrian", "kernel", "localized"])
def test_rows_that_tie_at_the_threshold_are_covered(row, method):
    X, y = np.tile(row, (40, 1)), np.zeros(40, int)
    model = calibrate(EchoClassifier(range(len(row))), X, y, method=method)
    assert outcomes_of(model, X, y).covered.all()
    assert model.spec.reference.summary.total.coverage == 1


def test_rounding_in_the_bounds_does_not_miss_tied_rows():
    rng = np.random.default_rng(0)
    for point, truth in rng.normal(size=(40, 2)) * [1, 1e-3]:
        X, y = np.full((9, 1), point), np.full(9, truth)
        assert outcomes_of(calibrate(EchoRegressor(), X, y), X, y).covered.all()


def test_tie_share_is_the_coverage_beyond_the_rank():
    assert steady(["a", "b"]).spec.reference.tie_share == 1 / 20


def test_aps_leaves_out_classes_of_zero_probability():
    model = calibrate(
        EchoClassifier(["a", "b", "c"]), np.tile(np.eye(3), (7, 1)), list("abc") * 7, score="aps"
    )
    assert model.predict([[0.0, 1.0, 0.0]])["set"][0] == ["b"]


def test_an_empty_set_is_a_miss():
    model = steady(["a", "b"])
    assert model.predict([[0.5, 0.5]])["set"][0] == []
    metrics = evaluate(model, binary([0.5, 0.1]), ["a", "a"]).metrics
    assert (metrics["coverage/empirical"], metrics["sets/empty_share"]) == (0.5, 0.5)


@pytest.mark.parametrize("score", ["lac", "aps"])
@pytest.mark.parametrize("method", ["split", "mondrian", "kernel"])
def test_binary_sets_bounds_and_coverage_agree_at_the_edges(score, method):
    base, X, y = example("binary", 300)
    X = X[["p0", "p1"]]
    model = calibrate(base, X, y, score=score, method=method)
    edges = np.concatenate([model.spec.scores, 1 - model.spec.scores, [0, 0.5, 1]])
    fresh = binary(np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 1)]))
    said = model.predict(fresh)
    for label, reached in (("no", said["lower"] == 0), ("yes", said["upper"] == 1)):
        assert [label in cell for cell in said["set"]] == reached.tolist()
        assert (outcomes_of(model, fresh, [label] * len(fresh)).covered == reached).all()


@pytest.mark.parametrize(
    ("classes", "options", "X", "y", "brier"),
    [
        ([1, 2], {}, binary([0.1, 0.3]), [1, 1], 0.05),
        (["bad", "ok"], {"positive": "bad"}, [[0.9, 0.1], [0.2, 0.8]], ["bad", "ok"], 0.025),
        (["low", "mid", "high"], {}, [[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]], ["low", "high"], 0.06),
        (["low", "mid", "high"], {"classes": ["high", "low", "mid"]}, [[0.8, 0.1, 0.1]], ["low"], 0.06),
    ],
)
def test_probabilities_follow_the_models_own_classes(classes, options, X, y, brier):
    assert evaluate(steady(classes, **options), X, y).metrics["calibration/brier"] == pytest.approx(brier)


def test_the_positive_class_is_chosen_by_name():
    model = steady(["bad", "ok"], positive="bad")
    assert model.classes == ("ok", "bad")
    assert model.predict([[0.9, 0.1]]).iloc[0][["prediction", "probability", "set"]].tolist() == [
        "bad",
        0.9,
        ["bad"],
    ]
    assert steady([0, 1], positive="0").classes == (1, 0)
    with pytest.raises(InputError, match="Did you mean 'bad'"):
        steady(["bad", "ok"], positive="Bad")


def test_a_label_that_the_model_never_knew_is_a_named_miss():
    model = steady(["a", "b"])
    report = evaluate(model, binary([0.1] * 3), ["a", "z", None])
    assert (report.metrics["coverage/empirical"], report.summary.unknown_labels) == (0.5, {"z": 1})
    with pytest.raises(InputError, match="No label matches any class"):
        evaluate(model, binary([0.1]), ["z"])


@pytest.mark.parametrize(
    "spelled", [["TRUE", "FALSE"], [" true", "false "], [1, 0], [1.0, 0.0], ["1.0", "0"]]
)
def test_respelled_labels_give_the_same_result(spelled):
    model, X = steady([False, True]), binary([0.8, 0.4])
    assert evaluate(model, X, spelled).metrics == evaluate(model, X, [True, False]).metrics


def test_rows_without_a_label_count_towards_width_only():
    model = calibrate(EchoRegressor(), np.zeros((9, 1)), np.ones(9))
    report = evaluate(model, np.ones((3, 1)), ["1", "", "5"])
    assert (report.metrics["coverage/empirical"], report.summary.width.count) == (0.5, 3)


@pytest.mark.parametrize("row", [[0.4, 0.1], [np.inf, 0], [np.nan, 1], [1.2, -0.2]])
def test_values_that_are_not_probabilities_are_refused_by_row(row):
    with pytest.raises(InputError, match=r"sum to 1.* in row second"):
        steady(["a", "b"]).predict(pd.DataFrame([[0.5, 0.5], row], index=["first", "second"]))


def test_a_prediction_that_is_not_finite_is_refused_by_row():
    with pytest.raises(InputError, match=r"finite predictions.* in row 3"):
        calibrate(EchoRegressor(), [[0.0]] * 3 + [[np.nan]] * 9, [0] * 12)


def test_crossed_quantiles_have_no_width_and_are_counted():
    pair = EchoRegressor(1), EchoRegressor(2)
    model = calibrate(EchoRegressor(), [[1.0, 0, 2]] * 9, [2] * 9, quantile_models=pair)
    fresh = [[5.0, 6, 4], [1.0, 0, 2]]
    assert model.predict(fresh)["width"].tolist() == [0, 2]
    metrics = evaluate(model, fresh, [5, 1]).metrics
    assert (metrics["rows/crossed"], metrics["coverage/empirical"]) == (1, 0.5)


def test_small_and_unseen_groups_get_the_pooled_threshold():
    X = pd.DataFrame({"point": 0.0, "shop": ["a"] * 9 + ["b"] * 9 + ["tiny"]})
    model = calibrate(EchoRegressor(), X, np.arange(1, 20), alpha=0.2, method="mondrian", by="Shop")
    fresh = pd.DataFrame({"point": 0.0, "shop": ["a", " B", "tiny", "new", None]})
    assert model.predict(fresh)["upper"].tolist() == [8, 17, 16, 16, 16]
    assert evaluate(model, fresh, np.zeros(5)).metrics["rows/pooled"] == 3
    assert model.spec.reference.owed_by_column == "shop" and "'tiny'" in model.spec.notes[0]


def test_a_class_too_rare_for_its_own_threshold_is_counted():
    model = steady(["a", "b"], method="mondrian")
    assert model.spec.reference.owed_by_class and "'b'" in model.spec.notes[0]
    assert evaluate(model, binary([0.1] * 3), ["a", "b", "b"]).metrics["rows/pooled"] == 2


def test_the_kernel_standardises_encodes_and_fills_before_it_weighs():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"point": 0.0, "big": 1e9 + rng.normal(size=300), "gappy": rng.normal(size=300) * 50})
    X = X.assign(gappy=X["gappy"].mask(rng.random(300) < 0.2), shop=rng.choice(["a", "b"], 300))
    y = rng.random(200)
    model = calibrate(EchoRegressor(), X[:200], y, method="kernel", bandwidth=0.7)
    numbers = X[["big", "gappy"]]
    points = ((numbers - numbers[:200].mean()) / numbers[:200].std(ddof=0)).fillna(0)
    points = points.join(pd.get_dummies(X["shop"])).to_numpy(float)
    expected = [
        np.quantile(
            y, 0.9, method="inverted_cdf", weights=np.exp(-((points[:200] - row) ** 2).sum(axis=1) / 0.98)
        )
        for row in points[200:]
    ]
    assert model.predict(X[200:])["upper"].tolist() == expected


def test_the_kernels_reference_is_leave_one_out():
    X, y = np.column_stack([np.zeros(200), np.arange(200.0) ** 2]), np.random.default_rng(0).random(200)
    model = calibrate(EchoRegressor(), X, y, method="kernel", bandwidth=1e-3, standardize=False)
    assert outcomes_of(model, X, y).covered.all()
    assert not model.spec.reference.guaranteed
    assert model.spec.reference.summary.total.coverage == pytest.approx(0.5, abs=0.1)


def test_recalibration_is_fitted_and_measured_on_different_rows():
    base, X, y = example("binary", 4000)
    model = calibrate(base, X, y, recalibration="venn_abers")
    before, after = model.spec.recalibration.table()
    assert before["rows"] == after["rows"] == model.spec.reference.n_calibration == 2000
    assert after["brier"] < before["brier"] and after["ece"] < before["ece"] / 2 and after["flipped"] > 0
    said = model.predict(X)
    assert said["probability"].between(said["probability_lower"], said["probability_upper"]).all()
    assert len(model.spec.calibration_hashes) == 4000


def test_timestamps_measure_how_misses_cluster_by_day():
    rng = np.random.default_rng(0)
    day = np.repeat(np.arange(40), 50)
    X = pd.DataFrame({"ts": pd.Timestamp("2025-01-01") + pd.to_timedelta(day, "D"), "point": 0.0})
    shocked = calibrate(EchoRegressor(), X, rng.normal(size=40)[day] + rng.normal(size=2000), time="ts").spec
    calm = calibrate(
        EchoRegressor(), X[["point"]], rng.normal(size=2000), time=X["ts"].astype(str).tolist()
    ).spec
    assert (shocked.time_column, list(shocked.inputs)) == ("ts", ["point"])
    assert shocked.reference.rows_per_day == pytest.approx(50)
    assert shocked.reference.day_correlation > 0.05 > calm.reference.day_correlation


def test_the_reference_holds_every_column_that_could_be_a_segment():
    base, X, y = example("regression", 300)
    X = X.assign(hour=np.arange(300.0) % 3, member=np.arange(300) % 2 == 0, id=np.arange(300))
    segments = calibrate(
        base, X, y, segment=pd.DataFrame({"team": ["a", "b"] * 150})
    ).spec.reference.summary.by_segment
    assert {name: sorted(values) for name, values in segments.items()} == {
        "region": ["APAC", "EU", "US"],
        "hour": ["0", "1", "2"],
        "member": ["False", "True"],
        "team": ["a", "b"],
    }


def test_rows_pair_by_position_and_unlabelled_ones_are_left_out_aloud():
    X = pd.DataFrame({"point": np.arange(20.0)}, index=np.arange(20)[::-1])
    with pytest.warns(UserWarning, match="1 of 20 calibration rows have no label"):
        model = calibrate(EchoRegressor(), X, pd.Series([*range(19), None], name="sales"), reference_rows=0)
    assert (model.spec.threshold(), model.target, model.spec.sample) == (0, "sales", None)
    assert model.predict(X).index.equals(X.index)


def test_a_repeated_index_is_kept():
    base, X, y = example("binary", 40)
    X.index = np.arange(40)[::-1] % 3
    model = calibrate(base, X, y, method="mondrian", by="region")
    expected = model.predict(X.reset_index(drop=True)).set_axis(X.index)
    pd.testing.assert_frame_equal(model.predict(X.astype(str)), expected)


def test_settings_repeat_a_calibration_on_rows_read_as_text():
    base, X, y = example("binary", 300)
    first = calibrate(
        base, X, y, method="mondrian", positive="no", rule="absolute_width", recalibration="platt"
    )
    again = calibrate(first, X.astype(str), y.to_numpy(), **json.loads(json.dumps(first.spec.options)))
    pd.testing.assert_frame_equal(again.predict(X), first.predict(X))
    assert again.target == calibrate(first, X, y.to_numpy()).target == "label"


def test_a_shared_set_cannot_be_changed_by_accident():
    cells = steady(["a", "b"]).predict(binary([0.1, 0.1]))["set"]
    with pytest.raises(TypeError, match="copy"):
        cells[0].append("b")
    assert json.dumps(cells.tolist()) == cells.to_json(orient="values").replace(",", ", ") == '[["a"], ["a"]]'


def test_sets_of_many_classes():
    X = np.random.default_rng(0).dirichlet([0.2] * 70, 200)
    model = calibrate(EchoClassifier(range(70)), X, np.argsort(X)[:, -2])
    expected = [np.flatnonzero(1 - row <= model.spec.threshold()).tolist() for row in X]
    assert model.predict(X)["set"].tolist() == expected


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("binary", {"method": "jackknife"}, "split, mondrian, kernel, localized"),
        ("binary", {"score": "cqr"}, "lac, aps"),
        ("binary", {"by": "region"}, "needs method='mondrian'"),
        ("binary", {"bandwidth": 1}, "needs method='kernel'"),
        ("binary", {"method": "kernel", "bandwidth": 0}, "positive number"),
        ("binary", {"min_probability": 0.5}, "needs a rule"),
        ("binary", {"classes": ["x", "y"]}, "model's classes.* in row 0"),
        ("binary", {"classes": ["x", "y", "z"]}, "model's 2 distinct"),
        ("binary", {"recalibration": "platt", "alpha": 0.05}, "at least 38 calibration rows"),
        ("binary", {"segment": ["regoin"]}, "Did you mean 'region'"),
        ("binary", {"time": "region"}, "ISO 8601.* in row 0"),
        ("binary", {"time": ["2025-01-01"]}, "same number of rows"),
        ("binary", {"time": np.arange(2000, 2030)}, "times rather than numbers"),
        ("binary", {"method": "mondrian", "by": np.zeros(30)}, "must name a column"),
        ("binary", {"seed": -1}, "whole number"),
        ("multiclass", {"positive": "low"}, "needs a binary"),
        ("multiclass", {"rule": "absolute_width"}, "needs intervals"),
        ("regression", {"method": "mondrian"}, "Name a column"),
        ("regression", {"score": "cqr"}, "needs quantiles"),
        ("regression", {"recalibration": "platt"}, "needs a classifier"),
        ("regression", keywords("regression", "split", "cqr") | {"score": "absolute"}, "score='cqr'"),
    ],
)
def test_bad_options_are_refused(task, options, message):
    with pytest.raises(InputError, match=message):
        calibrate(*example(task, 30), **options)
