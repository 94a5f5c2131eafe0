import pandas as pd
import pytest

from mlflow_conformal import calibrate
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import reliable
from mlflow_conformal.model.conformal import evaluate
from tests.support.echo_models import example

SERVED = pd.DataFrame(
    {
        "probability": [0.95, 0.8, 0.8, 0.8, 0.6],
        "lower": [0.85, 0.66, 0.6, 0.5, 0.55],
        "upper": [1.0, 0.94, 1.0, 1.0, 0.65],
    },
    index=list("abcde"),
)


@pytest.mark.parametrize(
    ("rule", "rows"), [("relative_bounds", "abc"), ("absolute_width", "ab"), ("relative_width", "a")]
)
def test_each_rule_among_likely_rows(rule, rows):
    assert list(SERVED.index[reliable(SERVED, rule=rule, min_probability=0.7)]) == list(rows)
    assert reliable(SERVED, rule=rule)["e"]


def test_a_regressors_rule_is_relative_to_the_size_of_its_prediction():
    served = pd.DataFrame({"prediction": [-100, -10], "lower": [-110, -20], "upper": [-90, 0]})
    for rule in ("relative_bounds", "relative_width"):
        assert reliable(served, rule=rule).tolist() == [True, False]


def test_a_stored_rule_is_applied_and_counted():
    base, X, y = example("binary", 400)
    rule = {"rule": "absolute_width", "limit": 0.45, "min_probability": 0.7}
    model = calibrate(base, X, y, alpha=0.3, **rule)
    said, metrics = model.predict(X), evaluate(model, X, y).metrics
    pd.testing.assert_series_equal(said["reliable"], reliable(said, **rule))
    assert metrics["reliable/likely"] == (said["probability"] >= 0.7).sum()
    assert 0 < metrics["reliable/share"] == said["reliable"].sum() / metrics["reliable/likely"] < 1


@pytest.mark.parametrize(
    ("served", "options", "message"),
    [
        (SERVED, {"rule": "tight"}, "rule must be one of"),
        (SERVED, {"rule": "absolute_width", "limit": -1}, "limit must be"),
        (SERVED, {"rule": "absolute_width", "min_probability": 70}, "between 0 and 1"),
        (SERVED[["probability"]], {"rule": "absolute_width"}, "lower, upper"),
    ],
)
def test_bad_rules_are_refused(served, options, message):
    with pytest.raises(InputError, match=message):
        reliable(served, **options)
