import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression

import mlflow_conformal as mc
from mlflow_conformal.report.style import png
from tests.support.fitted import FEATURES, boosted, encoded, table

HELD = table(300, seed=1)


@pytest.fixture(scope="module")
def binary():
    return mc.calibrate(boosted("late"), HELD[FEATURES], HELD.late, alpha=0.3, recalibration="platt")


def only_axes(figure):
    assert isinstance(figure, Figure)
    (axes,) = figure.axes
    return axes


def test_class_balance_draws_names_as_plain_text():
    figure = mc.plots.class_balance([r"$\bad$", r"$\bad$", "東", None])
    assert [bar.get_width() for bar in only_axes(figure).patches] == [2, 1]
    assert png(figure).startswith(b"\x89PNG")


def test_feature_importance_is_in_falling_order(binary):
    for model in (binary, mc.calibrate(binary.base.get_booster(), HELD, HELD.late)):
        axes = only_axes(mc.plots.feature_importance(model))
        shares = [bar.get_width() for bar in axes.patches]
        assert axes.get_yticklabels()[0].get_text() == "x"
        assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)


def test_scores_counts_every_row_and_marks_q(binary):
    axes = only_axes(mc.plots.scores(binary))
    assert sum(bar.get_height() for bar in axes.patches) == 150
    assert axes.lines[0].get_xdata()[0] == binary.spec.threshold()


def test_predictions_are_drawn_as_they_are(binary):
    predictions = binary.predict(HELD).sort_values("probability")
    assert (
        only_axes(mc.plots.sorted_predictions(predictions[::-1])).lines[0].get_ydata().tolist()
        == predictions.probability.tolist()
    )
    points = only_axes(mc.plots.width_against_probability(predictions)).collections[0].get_offsets()
    np.testing.assert_array_equal(points, predictions[["probability", "width"]])
    axes = only_axes(mc.plots.width_histogram(predictions, limit=0.4, min_probability=0.6))
    assert sum(bar.get_height() for bar in axes.patches) == (predictions.probability >= 0.6).sum() > 0
    assert axes.lines[0].get_xdata()[0] == 0.4


def test_reliability_draws_the_reports_points(binary):
    report = mc.evaluate(binary, HELD, HELD.late)
    drawn = only_axes(mc.plots.reliability(report)).lines[1].get_xydata().tolist()
    assert drawn == [[point.stated, point.observed] for point in report.reliability()]
    labels = only_axes(mc.plots.reliability_before_after(binary)).get_legend_handles_labels()[1]
    assert [label.partition(",")[0] for label in labels] == ["Perfect", "Before", "After (platt)"]


def test_a_picture_that_does_not_suit_the_model_is_refused():
    model = mc.calibrate(encoded(LinearRegression(), "minutes"), HELD, HELD.minutes)
    for draw, given, message in [
        (mc.plots.feature_importance, model, "Pipeline has none"),
        (mc.plots.reliability_before_after, model, "with recalibration"),
        (mc.plots.width_histogram, model.predict(HELD), "'probability' is missing"),
        (mc.plots.class_balance, [], "at least one label"),
    ]:
        with pytest.raises(mc.InputError, match=message):
            draw(given)
